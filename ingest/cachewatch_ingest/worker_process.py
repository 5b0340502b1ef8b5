"""Starts worker processes that exit with their parent."""

import gc
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import get_context, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess


def start_worker[Argument](
    target: Callable[[Argument, Connection], None], argument: Argument
) -> tuple[BaseProcess, Connection]:
    """Run `target(argument, connection)` in a new process.

    Returns the process and the parent's end of the connection. Closing that end stops the worker.
    """
    context = get_context("spawn")  # A fork would inherit the database's threads and lock.
    parent_connection, child_connection = context.Pipe()
    with child_connection, _block_sigint():
        process = context.Process(
            target=_run_worker, args=(target, argument, child_connection), daemon=True
        )
        process.start()
    return process, parent_connection


def raise_gc_threshold() -> None:
    """Make garbage collection rare, because a batch has many tuples and no reference cycles."""
    gc.set_threshold(500_000)


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT. A child inherits the mask, so Ctrl-C cannot interrupt its start-up."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting the tracker later would unblock SIGINT.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_worker[Argument](
    target: Callable[[Argument, Connection], None], argument: Argument, connection: Connection
) -> None:
    # The parent also receives SIGINT, and stops the worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise_gc_threshold()
    with suppress(ConnectionError, EOFError):
        target(argument, connection)
