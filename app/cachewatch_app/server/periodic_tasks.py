"""Periodic background tasks. Each has its own thread, so that none delays another."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

# Ingestion has priority: an exporter with a full queue drops calls, but analysis can run later.
_MAX_DEFERRAL_S: Final = 20
_POLL_INTERVAL_S: Final = 0.25

_log: Final = logging.getLogger(__name__)


class PeriodicTask:
    """Calls `run_once` every `interval_s`, or again immediately while it returns True.

    While `should_defer` returns True, the next run is deferred for up to `_MAX_DEFERRAL_S`.
    """

    def __init__(
        self,
        name: str,
        interval_s: float,
        run_once: Callable[[], bool | None],
        should_defer: Callable[[], bool] = lambda: False,
    ) -> None:
        self.name = name
        self.is_failing = False
        self._interval_s = interval_s
        self._run_once = run_once
        self._should_defer = should_defer
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _run_loop(self) -> None:
        while not self._stop_event.is_set():
            has_more_work = False
            try:
                has_more_work = bool(self._run_once())
            except Exception:
                if not self.is_failing:  # Log only the first of consecutive failures.
                    _log.exception("Background task %s failed and will be retried", self.name)
                self.is_failing = True
            else:
                self.is_failing = False
            if not has_more_work:
                self._wait_for_next_run()

    def _wait_for_next_run(self) -> None:
        deadline_s = time.monotonic() + _MAX_DEFERRAL_S
        wait_s = self._interval_s
        while not self._stop_event.wait(wait_s) and self._should_defer():
            if time.monotonic() >= deadline_s:
                return
            wait_s = _POLL_INTERVAL_S
