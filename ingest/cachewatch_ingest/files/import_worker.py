"""The worker process of an import, which lets parsing and storing run on separate cores."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from cachewatch_ingest.files.import_batches import ImportBatch, ImportBatchReader
from cachewatch_ingest.worker_process import start_worker


@contextmanager
def read_batches_in_worker(batch_reader: ImportBatchReader) -> Iterator[Iterator[ImportBatch]]:
    """Iterate `batch_reader` in a worker. Pipe backpressure keeps it at most one batch ahead."""
    worker, receiver = start_worker(_send_batches, batch_reader)
    try:
        yield _receive_batches(receiver)
    finally:
        worker.kill()
        worker.join()
        receiver.close()


def _receive_batches(receiver: Connection) -> Iterator[ImportBatch]:
    try:
        while message := receiver.recv_bytes():
            yield pickle.loads(message)
    except EOFError, OSError:
        raise ChildProcessError(
            "The worker process that parses the files exited unexpectedly."
        ) from None


def _send_batches(batch_reader: ImportBatchReader, sender: Connection) -> None:
    for batch in batch_reader:
        message = io.BytesIO()
        pickler = pickle.Pickler(message, pickle.HIGHEST_PROTOCOL)
        pickler.fast = True  # Disables the memo, which is safe because a batch has no cycles.
        pickler.dump(batch)
        sender.send_bytes(message.getbuffer())
    sender.send_bytes(b"")
