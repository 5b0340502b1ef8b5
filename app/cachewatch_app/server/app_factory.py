"""Factories of the ASGI applications and periodic tasks of the server and of a receiver."""

from collections.abc import Callable
from importlib import import_module
from typing import Final

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.types import ASGIApp, Receive, Scope, Send

from cachewatch.call import DAY_US, get_now_us
from cachewatch_analysis import misses, rollup
from cachewatch_app.app_context import AppContext
from cachewatch_app.errors import UserError
from cachewatch_app.server.api import build_api_routes
from cachewatch_app.server.monitoring import build_monitoring_routes
from cachewatch_app.server.periodic_tasks import PeriodicTask
from cachewatch_dashboard.context import DashboardContext
from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.receiver import IngestReceiver
from cachewatch_ingest.request_body import RETRY_AFTER_HEADERS, RequestBodyReader
lazy from cachewatch_ingest.store.clickhouse.ingest_queue import IngestQueue

_HOUR_S: Final = 3600
# A dashboard page that needs miss causes is blocked for one batch of this many calls.
_CLASSIFICATION_BATCH_SIZE: Final = 50_000


def _build_periodic_tasks(app_context: AppContext, receiver: IngestReceiver) -> list[PeriodicTask]:
    analysis_context, alert_service = app_context.analysis_context, app_context.alert_service

    def evaluate_alerts() -> bool:
        alert_service.run_cycle(get_now_us())
        return alert_service.is_behind

    def refresh_totals() -> None:
        rollup.refresh_rollup(analysis_context)

    def classify_misses() -> bool:
        return not misses.refresh_classifications(analysis_context, _CLASSIFICATION_BATCH_SIZE)

    tasks = [
        PeriodicTask("spool", 0.25, app_context.ingest_pending_calls),
        PeriodicTask(
            "alerts",
            1,
            evaluate_alerts,
            lambda: receiver.is_busy() and not alert_service.is_in_group_wait,
        ),
        PeriodicTask("totals", 10, refresh_totals),
        PeriodicTask("misses", 5, classify_misses, receiver.is_busy),
    ]
    if retention_days := app_context.settings.retention_days:
        delete_expired_calls = app_context.store.delete_expired_calls
        tasks.append(
            PeriodicTask(
                "retention",
                _HOUR_S,
                lambda: delete_expired_calls(get_now_us() - retention_days * DAY_US),
            )
        )
    return tasks


def build_server_app(
    app_context: AppContext, *, is_simulated: bool
) -> tuple[Starlette, list[PeriodicTask]]:
    body_reader = RequestBodyReader()
    receiver = IngestReceiver(app_context.store, body_reader)
    tasks = _build_periodic_tasks(app_context, receiver)
    dashboard = _LazyDashboard(
        DashboardContext(
            analysis_context=app_context.analysis_context,
            alert_service=app_context.alert_service,
            spool_directory=app_context.spool_directory,
            server_url=app_context.dashboard_url,
            is_simulated=is_simulated,
        )
    )
    app = Starlette(
        routes=[
            *receiver.build_routes(),
            *build_api_routes(app_context, body_reader),
            *build_monitoring_routes(app_context, receiver, tasks),
            Mount("/", dashboard),
        ],
        exception_handlers={
            UserError: _build_error_handler(400),
            StoreError: _build_error_handler(503, RETRY_AFTER_HEADERS),
        },
    )
    return app, tasks


def build_receiver_app(ingest_queue: IngestQueue) -> tuple[Starlette, list[PeriodicTask]]:
    receiver = IngestReceiver(ingest_queue, RequestBodyReader())

    def check_database() -> None:
        ingest_queue.check_connection()
        # A load balancer sends no calls to a failing receiver, so no write would reset the flag.
        receiver.is_failing = False

    tasks = [PeriodicTask("database", 5, check_database)]
    routes = [*receiver.build_routes(), *build_monitoring_routes(None, receiver, tasks)]
    return Starlette(routes=routes), tasks


class _LazyDashboard:
    """Imports Streamlit on the first request, to reduce start-up time and idle memory."""

    def __init__(self, context: DashboardContext) -> None:
        self._context = context
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            module = await run_in_threadpool(import_module, "cachewatch_dashboard.app")
            self._app = self._app or module.build_dashboard_app(self._context)
        await self._app(scope, receive, send)


def _build_error_handler(
    status: int, headers: dict[str, str] | None = None
) -> Callable[[Request, Exception], Response]:
    return lambda _, error: PlainTextResponse(str(error), status, headers)
