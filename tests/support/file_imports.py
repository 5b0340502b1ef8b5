"""Helpers that parse and import files in the test process, without the `import` command."""

import json

from cachewatch.call import Call
from cachewatch_ingest.files import parse_call_log_body
from cachewatch_ingest.files.import_batches import ImportBatchReader
from cachewatch_ingest.files.import_summary import ImportSummary
from cachewatch_ingest.files.importer import import_files
from cachewatch_ingest.files.input_files import find_files
from cachewatch_ingest.timestamps import TimestampParser


def encode_jsonl(*lines):
    return b"".join(json.dumps(line).encode() + b"\n" for line in lines)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_files(*paths, timestamp_parser=None):
    """Parse the files at `paths` without storing them. Return the calls and the import summary."""
    calls, summary = [], ImportSummary()
    for batch in ImportBatchReader(find_files(paths), timestamp_parser or TimestampParser()):
        calls += Call.from_rows(batch.rows)
        summary.extend(batch.summary)
    return calls, summary


def read_call_log(body, content_type=""):
    (batch,) = parse_call_log_body(body, content_type)
    return batch


def import_into_store(store, *paths):
    def add_rows(rows):
        return store.add_calls(Call.from_rows(rows), is_backfill=True)

    return import_files(find_files(paths), TimestampParser(), add_rows, dict, lambda *_: None)


def read_stored_calls(store):
    return [call for batch in store.scan_calls() for call in batch]


def get_token_counts(call):
    return call.uncached_tokens, call.cache_write_tokens, call.cache_read_tokens, call.output_tokens


def compute_call_totals(calls):
    """Return the call count, then the uncached, cache write, cache read and output token totals."""
    return len(calls), *map(sum, zip(*map(get_token_counts, calls), strict=True))


def get_error_causes(summary):
    """Return the cause of each error in `summary`, by line number."""
    return {error.line: error.cause for error in summary.errors}
