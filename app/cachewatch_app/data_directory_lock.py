"""The exclusive lock on a data directory, and `server.json`, which locates the lock's server."""

from pathlib import Path
from typing import Final

import msgspec
from filelock import FileLock, Timeout

from cachewatch_app.errors import UserError

# Identifies the server process that a command expects, and authenticates the command to it.
RUN_KEY_HEADER: Final = "x-cachewatch-run-key"


class ServerAddress(msgspec.Struct):
    url: str
    run_key: str


class DataDirectoryLock:
    def __init__(self, data_directory: Path) -> None:
        self._data_directory = data_directory
        self._file_lock = FileLock(data_directory / "owner.lock", mode=0o600, thread_local=False)
        self._address_path = data_directory / "server.json"

    def try_acquire(self) -> bool:
        try:
            self._data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file_lock.acquire(blocking=False)
            self._address_path.unlink(missing_ok=True)  # Left by a killed server.
        except Timeout:
            return False
        except OSError as error:
            raise UserError(
                f"Cannot use the data directory {self._data_directory}: {error.strerror}. "
                "Set CACHEWATCH_DATA to a writable directory."
            ) from None
        return True

    def write_server_address(self, address: ServerAddress) -> None:
        self._address_path.write_bytes(msgspec.json.encode(address))

    def read_server_address(self) -> ServerAddress | None:
        """Return the lock holder's address if it is a server. `run_key` detects a stale one."""
        try:
            return msgspec.json.decode(self._address_path.read_bytes(), type=ServerAddress)
        except FileNotFoundError, msgspec.DecodeError:
            return None

    def close(self) -> None:
        if self._file_lock.is_locked:
            self._address_path.unlink(missing_ok=True)
            self._file_lock.release()
