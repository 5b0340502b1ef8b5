"""Parsers and the importer for call logs, OTLP JSON files and the logs of coding agents."""

from cachewatch_ingest.files.format_detection import parse_call_log_body
from cachewatch_ingest.files.parsed_batch import LineErrorEntry, ParsedBatch

__all__ = ["LineErrorEntry", "ParsedBatch", "parse_call_log_body"]
