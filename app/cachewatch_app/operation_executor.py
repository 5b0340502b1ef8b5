"""Execution of a command's operations: in the server if one is running, otherwise in-process."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from typing import Final, Self

from cachewatch_app.app_context import AppContext
from cachewatch_app.data_directory_lock import RUN_KEY_HEADER, DataDirectoryLock, ServerAddress
from cachewatch_app.errors import UserError
from cachewatch_app.operations import Operation
from cachewatch_app.settings import AppSettings, load_settings, reveal_secret

# Lazy, because the HTTP client is slow to import and is needed only if a server is running.
lazy from cachewatch_app.rpc_client import RpcClient, ServerUnavailableError

_POLL_INTERVAL_S: Final = 0.05
_POLL_COUNT_BEFORE_MESSAGE: Final = 60


def execute_operation[Request, Result](
    operation: Operation[Request, Result], request: Request
) -> Result:
    """Load the settings and execute a single `operation`."""
    with OperationExecutor(load_settings()) as executor:
        return executor.execute_operation(operation, request)


class OperationExecutor:
    """A context manager that keeps the store open between the operations of one command."""

    def __init__(self, settings: AppSettings) -> None:
        self._settings = settings
        self._directory_lock = DataDirectoryLock(settings.data)
        self._app_context: AppContext | None = None
        self._endpoint = settings.endpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._app_context:
            self._app_context.close()
        self._directory_lock.close()

    def execute_operation[Request, Result](
        self, operation: Operation[Request, Result], request: Request
    ) -> Result:
        attempts = _generate_attempts(self._settings)
        while self._app_context is None:
            if not self._endpoint and self._directory_lock.try_acquire():
                self._app_context = AppContext(self._settings)
                self._app_context.ingest_pending_calls()
            elif client := self._create_client():
                try:
                    return client.execute_operation(operation, request)
                except ServerUnavailableError as error:
                    self._fall_back_to_data_directory(client, error)
                finally:
                    client.close()
            next(attempts)
        return operation.function(self._app_context, request)

    def _create_client(self) -> RpcClient | None:
        if self._endpoint:
            token = reveal_secret(self._settings.token)
            return RpcClient(self._endpoint, {"authorization": f"Bearer {token}"} if token else {})
        address = self._directory_lock.read_server_address()
        return _create_local_client(address) if address else None

    def _fall_back_to_data_directory(self, client: RpcClient, error: Exception) -> None:
        """Stop using a local endpoint, or raise `UserError` for a remote one.

        Apps spool to the data directory while a local server is down, so their calls are there.
        """
        if not self._endpoint:
            return
        message = f"The server in CACHEWATCH_ENDPOINT cannot be reached ({error})."
        if not client.is_local:
            raise UserError(message)
        print(f"{message} Using {self._settings.data} instead.", file=sys.stderr)
        self._endpoint = None


def lock_data_directory(settings: AppSettings) -> DataDirectoryLock:
    """Acquire the lock. Wait if a command holds it, and raise `UserError` if a server does."""
    directory_lock = DataDirectoryLock(settings.data)
    for _ in _generate_attempts(settings):
        if directory_lock.try_acquire():
            break
        if address := directory_lock.read_server_address():
            with closing(_create_local_client(address)) as client, suppress(ServerUnavailableError):
                client.ping_server()
                raise UserError(
                    f"Another cachewatch server, at {address.url}, is already using "
                    f"{settings.data}. Stop it, or set CACHEWATCH_DATA to another directory."
                )
    return directory_lock


def _create_local_client(address: ServerAddress) -> RpcClient:
    return RpcClient(address.url, {RUN_KEY_HEADER: address.run_key})


def _generate_attempts(settings: AppSettings) -> Iterator[None]:
    """Yield once per attempt and sleep in between. Print one message if the wait is long."""
    for attempt_index in count():
        yield
        if attempt_index == _POLL_COUNT_BEFORE_MESSAGE:
            print(f"Waiting for another cachewatch command on {settings.data}", file=sys.stderr)
        time.sleep(_POLL_INTERVAL_S)
