"""Moves records from the on-disk spool into the call store."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from filelock import Timeout

from cachewatch.spool_directory import SpoolDirectory
from cachewatch.spool_format import SpoolRecords, decode_records
from cachewatch_ingest.store import CallStore

_BATCH_CALL_COUNT: Final = 10_000

_log: Final = logging.getLogger(__name__)


def consume_spool(store: CallStore, spool_directory: Path) -> int:
    """Store every record in `spool_directory`, and return the number of call records read.

    A file is deleted only after its commit, and storing it again is idempotent.
    """
    spool = SpoolDirectory(spool_directory)
    try:
        sealed_paths = spool.seal_and_list_files()
    except Timeout:  # A suspended app holds the lock. Its open file is consumed later.
        sealed_paths = spool.list_sealed_files()
    call_count = 0
    for paths, records in _read_batches(sealed_paths):
        store.add_calls(records.calls)
        store.add_dropped_calls(records.dropped_calls)
        for path in paths:
            path.unlink(missing_ok=True)
        call_count += len(records.calls)
    return call_count


def _read_batches(sealed_paths: list[Path]) -> Iterator[tuple[list[Path], SpoolRecords]]:
    paths: list[Path] = []
    batch = SpoolRecords()
    for path in sealed_paths:
        try:
            records = decode_records(path.read_bytes())
        except FileNotFoundError:  # An app has already sent the file to its endpoint.
            continue
        except OSError as error:
            _log.warning("Cannot read the spool file %s: %s", path, error.strerror)
            continue
        paths.append(path)
        batch.calls += records.calls
        batch.dropped_calls += records.dropped_calls
        if len(batch.calls) >= _BATCH_CALL_COUNT:
            yield paths, batch
            paths, batch = [], SpoolRecords()
    if paths:
        yield paths, batch
