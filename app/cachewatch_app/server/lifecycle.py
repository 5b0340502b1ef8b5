"""Start-up and shutdown of the server and of a receiver."""

import gc
import logging
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Final

import uvicorn
from starlette.types import ASGIApp

from cachewatch.network import is_loopback
from cachewatch_app.app_context import AppContext
from cachewatch_app.data_directory_lock import ServerAddress
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import lock_data_directory
from cachewatch_app.server.app_factory import build_receiver_app, build_server_app
from cachewatch_app.server.auth_middleware import AuthMiddleware, AuthSecrets
from cachewatch_app.server.periodic_tasks import PeriodicTask
from cachewatch_app.settings import AppSettings, reveal_secret
from cachewatch_ingest.store.hash_key import HASH_KEY_FILE, load_or_create_secret
lazy from cachewatch_ingest.store.clickhouse.ingest_queue import IngestQueue

_SHUTDOWN_TIMEOUT_S: Final = 5
_LOOPBACK_BY_WILDCARD_ADDRESS: Final = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run_server(
    settings: AppSettings,
    *,
    populate_store: Callable[[AppContext], None] | None = None,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` receives the local URL.

    `populate_store` runs before serving, and makes the dashboard label its data as simulated.
    """
    _prepare_process()
    with ExitStack() as stack:
        directory_lock = stack.enter_context(closing(lock_data_directory(settings)))
        listener = stack.enter_context(_bind_socket(settings))
        local_url, display_url = _get_listener_urls(listener)
        app_context = stack.enter_context(closing(AppContext(settings, display_url)))
        if populate_store:
            populate_store(app_context)
        auth_secrets = _load_server_secrets(settings, is_on_loopback=_is_on_loopback(listener))
        app, tasks = build_server_app(app_context, is_simulated=populate_store is not None)
        server = _create_uvicorn_server(app, auth_secrets, listener, settings)
        app_context.ingest_pending_calls()
        if clickhouse_store := app_context.clickhouse_store:

            def stop_if_lease_lost() -> None:
                server.should_exit |= clickhouse_store.lease.is_lost

            tasks.append(PeriodicTask("lease", 1, stop_if_lease_lost))
        _start_tasks(tasks, stack)
        listener.listen(server.config.backlog)
        directory_lock.write_server_address(ServerAddress(local_url, auth_secrets.run_key))
        print(f"cachewatch is at {app_context.dashboard_url} (data: {settings.data})", flush=True)
        if on_ready:
            on_ready(local_url)
        server.run([listener])
        if clickhouse_store and clickhouse_store.lease.is_lost:
            raise UserError(
                "Another cachewatch process has taken over the database. This server has stopped."
            )


def run_receiver(settings: AppSettings) -> None:
    """Receive calls and queue them in ClickHouse for the server. Uses no data directory."""
    database_url, hash_key = reveal_secret(settings.database_url), reveal_secret(settings.hash_key)
    if not database_url:
        raise UserError("--receiver-only needs a ClickHouse database in CACHEWATCH_DATABASE_URL.")
    if not hash_key:
        raise UserError(
            "--receiver-only needs CACHEWATCH_HASH_KEY, with the same value as the server. "
            f"If the server does not set it, use the text of {HASH_KEY_FILE} in its data directory."
        )
    _prepare_process()
    with ExitStack() as stack:
        listener = stack.enter_context(_bind_socket(settings))
        auth_secrets = _load_receiver_secrets(settings, is_on_loopback=_is_on_loopback(listener))
        app, tasks = build_receiver_app(
            stack.enter_context(closing(IngestQueue(database_url, hash_key)))
        )
        server = _create_uvicorn_server(app, auth_secrets, listener, settings)
        _start_tasks(tasks, stack)
        listener.listen(server.config.backlog)
        print(f"cachewatch is at {_get_listener_urls(listener)[1]} (receiving only)", flush=True)
        server.run([listener])


def _prepare_process() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    # Uvicorn raises the signal again after its own shutdown; unwinding closes the store cleanly.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: sys.exit(0))


def _create_uvicorn_server(
    app: ASGIApp, auth_secrets: AuthSecrets, listener: socket.socket, settings: AppSettings
) -> uvicorn.Server:
    config = uvicorn.Config(
        AuthMiddleware(
            app,
            auth_secrets,
            is_on_loopback=_is_on_loopback(listener),
            public_url=settings.public_url,
        ),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    config.load()
    gc.freeze()  # Otherwise each batch of calls makes the GC traverse all start-up objects.
    # A commit releases the GIL about 12 times, and waits this long to reacquire it each time.
    sys.setswitchinterval(0.001)
    return uvicorn.Server(config)


def _start_tasks(tasks: list[PeriodicTask], stack: ExitStack) -> None:
    for task in tasks:
        stack.callback(task.join, _SHUTDOWN_TIMEOUT_S)
    for task in tasks:
        task.start()
        stack.callback(task.stop)


def _bind_socket(settings: AppSettings) -> socket.socket:
    """Bind without listening, so that connections during start-up are refused, not queued."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise UserError(
            f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
    return listener


def _is_on_loopback(listener: socket.socket) -> bool:
    return is_loopback(listener.getsockname()[0])


def _get_listener_urls(listener: socket.socket) -> tuple[str, str]:
    """Return the URL for local clients and the URL to display."""
    host, port = listener.getsockname()[:2]
    local_url = _format_url(_LOOPBACK_BY_WILDCARD_ADDRESS.get(host, host), port)
    return local_url, _format_url(
        socket.gethostname(), port
    ) if host in _LOOPBACK_BY_WILDCARD_ADDRESS else local_url


def _format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _load_server_secrets(settings: AppSettings, *, is_on_loopback: bool) -> AuthSecrets:
    token, ingest_token = reveal_secret(settings.token), reveal_secret(settings.ingest_token)
    if token is None and (not is_on_loopback or settings.public_url or ingest_token):
        path = settings.data / "token"
        token = load_or_create_secret(path)
        # Print the token only to a terminal. Any other output may be a log.
        suffix = f": {token}" if sys.stdout.isatty() else "."
        print(f"A token is required. It is stored in {path}{suffix}", flush=True)
    return AuthSecrets(token, ingest_token, run_key=secrets.token_urlsafe(32))


def _load_receiver_secrets(settings: AppSettings, *, is_on_loopback: bool) -> AuthSecrets:
    """Require a configured token, because a generated one would differ between receivers."""
    token, ingest_token = reveal_secret(settings.token), reveal_secret(settings.ingest_token)
    if not (token or ingest_token) and (not is_on_loopback or settings.public_url):
        raise UserError(
            "Set CACHEWATCH_INGEST_TOKEN or CACHEWATCH_TOKEN to the same value on all receivers."
        )
    random_secret = secrets.token_urlsafe(32)
    return AuthSecrets(
        token or (ingest_token and random_secret), ingest_token, run_key=random_secret
    )
