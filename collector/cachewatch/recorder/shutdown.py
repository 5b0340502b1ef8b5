"""Runs a handler before the process exits normally, through `os._exit`, or on SIGTERM."""

import atexit
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn


def register_shutdown_handler(handler: Callable[[], None]) -> None:
    atexit.register(handler)
    _wrap_os_exit(handler)
    _install_sigterm_handler(handler)


def _wrap_os_exit(handler: Callable[[], None]) -> None:
    """Cover children of multiprocessing and job queues, which skip atexit through `os._exit`."""
    original_exit = os._exit

    @functools.wraps(original_exit)
    def run_handler_and_exit(status: int) -> NoReturn:
        try:
            handler()
        finally:
            original_exit(status)

    os._exit = run_handler_and_exit


def _install_sigterm_handler(handler: Callable[[], None]) -> None:
    """Handle SIGTERM only if it has the default action. An app that handles it exits normally."""

    def handle_sigterm(signal_number: int, _frame: object) -> None:
        # A handler installed later may chain to this one, and it decides whether the process exits.
        # PID 1 is never killed by a signal that it does not handle.
        if signal.getsignal(signal_number) is not handle_sigterm or os.getpid() == 1:
            return
        signal.signal(signal_number, signal.SIG_DFL)
        try:
            handler()
        finally:
            signal.raise_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handle_sigterm)
