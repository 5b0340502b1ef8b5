"""Makes it safe for the app to fork while the worker threads run."""

import os
import threading
from contextlib import suppress
from typing import Final

# filelock registers fork callbacks on import. If a worker imported it during a fork, only some of
# them would run, and the child could deadlock. Registered first, they also run after `fork_guard`.
import filelock  # noqa: F401

_FORK_LOCK_TIMEOUT_S: Final = 2.0


class _ForkGuard:
    """Delays a fork while a worker imports or encodes, so that the child inherits no held lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def acquire_before_fork(self) -> None:
        self.lock.acquire(timeout=_FORK_LOCK_TIMEOUT_S)

    def release_in_parent(self) -> None:
        with suppress(RuntimeError):  # `acquire_before_fork` timed out.
            self.lock.release()

    def reset_in_child(self) -> None:
        self.lock = threading.RLock()


fork_guard: Final = _ForkGuard()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_guard.acquire_before_fork,
        after_in_parent=fork_guard.release_in_parent,
        after_in_child=fork_guard.reset_in_child,
    )
