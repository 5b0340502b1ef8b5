"""Call ingestion (HTTP receiver, spool and file import), export, and the call store."""
