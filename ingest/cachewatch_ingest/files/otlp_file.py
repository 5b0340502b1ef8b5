"""Parser for OTLP JSON files: one export request, or one per line as the Collector writes."""

from cachewatch_ingest.files.parsed_batch import ParsedBatch
from cachewatch_ingest.otlp import decode_traces_json


class OtlpFileParser:
    def parse_record(self, line_number: int, record: bytes, batch: ParsedBatch) -> None:
        traces = decode_traces_json(record)
        batch.calls += traces.calls
        batch.line_numbers += [line_number] * len(traces.calls)
        if traces.rejected_span_count:
            other_count = traces.rejected_span_count - 1
            suffix = f" (and {other_count} more)" if other_count else ""
            batch.add_error(line_number, traces.error_message + suffix)

    def finish_batch(self, batch: ParsedBatch) -> None:
        """Do nothing: `parse_record` adds complete calls."""
