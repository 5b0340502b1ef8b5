"""The on-disk spool, to which many processes append and from which a reader consumes whole files.

Writers append to `<partition>.open`. That file is sealed, by renaming it to
`<time>-<random>-<partition>.spool`, when it is large or a reader requests it. Both steps hold the
directory lock, so a sealed file never changes.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from filelock import FileLock

from cachewatch.spool_format import encode_as_dropped_calls, split_records

DEFAULT_MAX_BYTES: Final = 256 * 2**20
LOCAL_PARTITION: Final = "local"
ANY_PARTITION: Final = "*"

_SEAL_THRESHOLD_BYTES: Final = 512 * 2**10
# The lock is held for one write, so a longer wait means that its holder is suspended.
_LOCK_TIMEOUT_S: Final = 2.0


class SpoolDirectory:
    """Methods raise OSError on a file system error or a lock timeout."""

    def __init__(self, path: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.path = path
        self._max_bytes = max_bytes

    def append_records(self, data: bytes, partition: str = LOCAL_PARTITION) -> None:
        """Append encoded records. `partition` separates the records for different endpoints."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        path = self.path / f"{partition}.open"
        with self._create_lock():
            for chunk in split_records(data, _SEAL_THRESHOLD_BYTES):
                if _append_or_roll_back(path, chunk) >= _SEAL_THRESHOLD_BYTES:
                    _seal_file(path)
                    self._drop_oldest_files(path)

    def seal_and_list_files(self, partition: str = ANY_PARTITION) -> list[Path]:
        """Return the pending files, oldest first. The caller deletes each after storing it."""
        if any(self.path.glob(f"{partition}.open")):
            with self._create_lock():
                for path in list(self.path.glob(f"{partition}.open")):
                    _seal_file(path)
        return self.list_sealed_files(partition)

    def list_sealed_files(self, partition: str = ANY_PARTITION) -> list[Path]:
        return sorted(self.path.glob(f"*-{partition}.spool"))

    def get_backlog_bytes(self) -> int:
        return sum(
            map(_get_file_size_bytes, [*self.list_sealed_files(), *self.path.glob("*.open")])
        )

    def _create_lock(self) -> FileLock:
        return FileLock(self.path / "lock", _LOCK_TIMEOUT_S, mode=0o600, poll_interval=0.005)

    def _drop_oldest_files(self, open_path: Path) -> None:
        excess_bytes = self.get_backlog_bytes() + _SEAL_THRESHOLD_BYTES - self._max_bytes
        for path in self.list_sealed_files():
            if excess_bytes <= 0:
                return
            with suppress(FileNotFoundError):  # A reader has just consumed the file.
                data = path.read_bytes()
                _append_or_roll_back(open_path, encode_as_dropped_calls(data, "spool full"))
                path.unlink()
                excess_bytes -= len(data)


def _append_or_roll_back(path: Path, data: bytes) -> int:
    """Append all of `data` or none of it, and return the new file size in bytes."""
    with open(path, "ab", buffering=0, opener=_open_private_file) as file:
        size_bytes = file.tell()
        if file.write(data) < len(data):
            file.truncate(size_bytes)
            raise OSError(f"no space left to write to {path}")
        return size_bytes + len(data)


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _seal_file(path: Path) -> None:
    # The random part keeps names unique if the clock is coarse or is set back.
    path.rename(path.with_name(f"{time.time_ns():020}-{os.urandom(4).hex()}-{path.stem}.spool"))


def _get_file_size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
