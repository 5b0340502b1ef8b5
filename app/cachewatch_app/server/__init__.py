"""The server process: ingestion, analysis, alerting and the dashboard."""
