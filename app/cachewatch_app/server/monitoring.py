"""The `/healthz` and `/metrics` routes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from cachewatch.spool_directory import SpoolDirectory
from cachewatch_analysis import totals
from cachewatch_analysis.filtering import CallFilter
from cachewatch_app.app_context import AppContext
from cachewatch_app.server.periodic_tasks import PeriodicTask
from cachewatch_ingest.receiver import IngestReceiver

_FEATURE_LABELS: Final = ("service", "feature")
type MetricSamples = Iterable[tuple[Sequence[str], float | None]]


def build_monitoring_routes(
    app_context: AppContext | None, receiver: IngestReceiver, tasks: list[PeriodicTask]
) -> list[Route]:
    """Build the routes. `app_context` is None in a `--receiver-only` process."""
    collector = _ServerMetricsCollector(app_context, receiver)

    async def get_health(_: Request) -> Response:
        failing_names = [task.name for task in tasks if task.is_failing]
        if receiver.is_failing:
            failing_names.append("ingest")
        body = {"status": "failing" if failing_names else "ok", "failing": failing_names}
        return JSONResponse(body, 503 if failing_names else 200)

    def get_metrics(_: Request) -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [Route("/healthz", get_health), Route("/metrics", get_metrics)]


class _ServerMetricsCollector(Collector):
    def __init__(self, app_context: AppContext | None, receiver: IngestReceiver) -> None:
        self._app_context = app_context
        self._receiver = receiver

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_ingest_metrics()
        if app_context := self._app_context:
            yield from self._collect_backlog_metrics(app_context)
            yield from self._collect_delivery_metrics(app_context)
            yield from self._collect_usage_metrics(app_context)

    def _collect_ingest_metrics(self) -> Iterator[Metric]:
        response_counts = self._receiver.response_counts.copy()
        yield _build_counter(
            "ingest_requests",
            "Requests to the ingest routes since the server started.",
            ("route", "status"),
            (((route, str(status)), count) for (route, status), count in response_counts.items()),
        )
        yield _build_counter(
            "ingest_records",
            "Calls received over HTTP since the server started, including duplicates.",
            ("outcome",),
            (((outcome,), count) for outcome, count in self._receiver.record_counts.copy().items()),
        )

    def _collect_backlog_metrics(self, app_context: AppContext) -> Iterator[Metric]:
        yield _build_counter(
            "dropped_calls",
            "Calls that an app or the server dropped.",
            ("service", "reason"),
            ((row[:2], row[2]) for row in app_context.store.count_dropped_calls()),
        )
        backlog_bytes = SpoolDirectory(app_context.spool_directory).get_backlog_bytes()
        yield GaugeMetricFamily(
            "cachewatch_spool_backlog_bytes",
            "Bytes in the spool that are not yet stored.",
            backlog_bytes,
        )
        if app_context.clickhouse_store:
            pending_call_count = app_context.clickhouse_store.queue_consumer.pending_call_count
            help_text = "Calls from receivers not yet stored."
            yield GaugeMetricFamily("cachewatch_inbox_backlog_calls", help_text, pending_call_count)

    def _collect_delivery_metrics(self, app_context: AppContext) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "cachewatch_alert_deliveries",
            "Notification deliveries by destination and state.",
            labels=("destination", "state"),
        )
        for destination, counts in app_context.alert_service.get_delivery_counts().items():
            family.add_metric((destination, "pending"), counts.pending_count)
            family.add_metric((destination, "failed"), counts.failed_count)
            family.add_metric((destination, "failed_attempts"), counts.failed_attempt_count)
        yield family

    def _collect_usage_metrics(self, app_context: AppContext) -> Iterator[Metric]:
        report = totals.query_usage_report(
            app_context.analysis_context, CallFilter(), _FEATURE_LABELS
        )
        rows = [(tuple(row.group_key.values()), row.totals) for row in report.groups]

        def build_feature_counter(
            name: str, help_text: str, get_value: Callable[[totals.UsageTotals], float | None]
        ) -> Metric:
            samples = ((labels, get_value(usage)) for labels, usage in rows)
            return _build_counter(name, help_text, _FEATURE_LABELS, samples)

        yield build_feature_counter("calls", "Stored calls.", lambda usage: usage.call_count)
        yield build_feature_counter(
            "unreported_calls",
            "Stored calls without cache token counts.",
            lambda usage: usage.unreported_call_count,
        )
        yield build_feature_counter(
            "unpriced_calls",
            "Stored calls without a price.",
            lambda usage: usage.unpriced_call_count,
        )
        yield build_feature_counter(
            "input_cost_usd", "Input cost in USD.", lambda usage: usage.input_cost_usd
        )
        yield build_feature_counter(
            "input_cost_without_cache_usd",
            "Input cost in USD if nothing had been cached.",
            lambda usage: usage.input_cost_without_cache_usd,
        )
        yield _build_counter(
            "tokens",
            "Tokens of the stored calls that have cache token counts.",
            (*_FEATURE_LABELS, "class"),
            (
                ((*labels, token_class), tokens)
                for labels, usage in rows
                if usage.reported_call_count
                for token_class, tokens in (
                    ("uncached", usage.uncached_tokens),
                    ("cache_read", usage.cache_read_tokens),
                    ("cache_write", usage.cache_write_tokens),
                    ("output", usage.output_tokens),
                )
            ),
        )


def _build_counter(
    name: str, help_text: str, labels: Sequence[str], samples: MetricSamples
) -> Metric:
    family = CounterMetricFamily(f"cachewatch_{name}", help_text, labels=labels)
    for label_values, value in samples:
        if value is not None:  # An unknown value is omitted, not reported as zero.
            family.add_metric(label_values, value)
    return family
