"""A background thread that runs a task periodically and on request."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from cachewatch.internal_errors import suppress_internal_errors

ENCODER_THREAD_NAME: Final = "cachewatch-encoder"
EXPORTER_THREAD_NAME: Final = "cachewatch-exporter"


class PeriodicWorker:
    """Calls `task(is_flushing)`, where `is_flushing` is true if `run_and_wait` is waiting."""

    def __init__(self, name: str, task: Callable[[bool], None], period_s: float) -> None:
        self._task = suppress_internal_errors(task)
        self._period_s = period_s
        # Unlike an Event, a SimpleQueue is safe in finalizers and signal handlers. The class is
        # looked up here because gevent may have patched it after this module was imported.
        self._requests: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._unstarted_threads = [threading.Thread(target=self._run_loop, name=name, daemon=True)]

    def start(self) -> None:
        """Start the thread. Idempotent and thread-safe."""
        if self._unstarted_threads:
            with suppress(IndexError):
                self._unstarted_threads.pop().start()

    def request_run(self) -> None:
        self._requests.put(None)

    def run_and_wait(self, timeout_s: float) -> bool:
        """Request a run that starts after this call. Return whether it ended in `timeout_s`."""
        completion_event = threading.Event()
        self._requests.put(completion_event)
        return completion_event.wait(timeout_s)

    def _run_loop(self) -> None:
        while True:
            requests = []
            with suppress(queue.Empty):
                requests.append(self._requests.get(timeout=self._period_s))
                while True:
                    requests.append(self._requests.get_nowait())
            waiters = [request for request in requests if request is not None]
            self._task(bool(waiters))
            for waiter in waiters:
                waiter.set()
