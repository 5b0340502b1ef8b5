"""Suppresses the hook's internal errors, and logs each distinct warning once."""

import functools
import logging
import traceback
from collections.abc import Callable
from typing import Final

_logger: Final = logging.getLogger("cachewatch")
_logged_warnings: Final[set[str]] = set()


def log_warning_once(message: str) -> None:
    if message not in _logged_warnings:
        _logged_warnings.add(message)
        _logger.warning("cachewatch: %s", message)


def log_internal_error(error: Exception) -> None:
    """Log the type and location of `error`, but not its message, which may quote a prompt."""
    *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
    log_warning_once(
        f"internal {type(error).__name__} at {frame.f_code.co_filename}:{line_number}; "
        "the app is not affected, but records may be incomplete"
    )


def suppress_internal_errors[**P, T](function: Callable[P, T]) -> Callable[P, T | None]:
    """Wrap `function` so that it logs an exception and returns None instead of raising it."""

    @functools.wraps(function)
    def call_suppressing_errors(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            log_internal_error(error)
            return None

    return call_suppressing_errors
