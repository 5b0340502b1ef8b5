"""The pipeline from the app's threads to the server: queue, encoder, spool and exporter."""

from cachewatch.recorder.event_queue import FLUSH_TIMEOUT_S, recorder

__all__ = ["FLUSH_TIMEOUT_S", "recorder"]
