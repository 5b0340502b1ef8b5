"""Progress output of long commands, on standard error."""

import sys
import time
from typing import Final, Self

_INITIAL_DELAY_S: Final = 1.0
_TERMINAL_INTERVAL_S: Final = 0.2
_LOG_INTERVAL_S: Final = 5.0


class ProgressReporter:
    """Overwrites one line on a terminal, and appends a line periodically to any other stream.

    A unit is whatever measures the command's work, such as a byte or a call.
    """

    def __init__(self, activity: str, total_unit_count: int) -> None:
        self._activity = activity
        self._total_unit_count = total_unit_count
        self._is_terminal = sys.stderr.isatty()
        self._next_report_s = time.monotonic() + _INITIAL_DELAY_S
        self._terminal_line = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal_line:
            print(" " * len(self._terminal_line), end="\r", file=sys.stderr, flush=True)

    def report_progress(self, completed_unit_count: int, call_count: int) -> None:
        now_s = time.monotonic()
        if now_s < self._next_report_s:
            return
        percentage = (
            f"{min(completed_unit_count / self._total_unit_count, 1):.0%}, "
            if self._total_unit_count
            else ""
        )
        text = f"{self._activity}: {percentage}{call_count:,} calls"
        if self._is_terminal:
            self._terminal_line = text
        print(text, end="\r" if self._is_terminal else "\n", file=sys.stderr, flush=True)
        self._next_report_s = now_s + (
            _TERMINAL_INTERVAL_S if self._is_terminal else _LOG_INTERVAL_S
        )
