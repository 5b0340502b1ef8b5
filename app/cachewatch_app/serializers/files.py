"""The JSON summaries of `import` and `export`."""

from pathlib import Path

from cachewatch.text import escape_control_characters
from cachewatch_app.serializers import JsonObject
lazy from cachewatch_ingest.export import ExportFormat
lazy from cachewatch_ingest.files.import_summary import ImportSummary


def serialize_import_summary(summary: ImportSummary) -> JsonObject:
    return {
        "files": {**summary.file_count_by_format},
        "records": summary.record_count,
        "new_calls": summary.new_call_count,
        "problem_count": summary.error_count,
        "problems": [
            {"file": error.file, "line": error.line, "cause": error.cause}
            for error in summary.errors
        ],
        "skipped_count": summary.skipped_file_count,
        "skipped": [*summary.skipped_files],
        "notes": {**summary.notes},
    }


def serialize_export_summary(
    path: Path, export_format: ExportFormat, call_count: int
) -> JsonObject:
    return {
        "file": escape_control_characters(str(path)),
        "format": export_format,
        "calls": call_count,
    }
