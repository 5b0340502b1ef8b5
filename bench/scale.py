"""Time of each page and command over 30 days, at 100,000 and 10 million calls, on both engines.

Usage: python -m bench.scale [--calls N] [--engines duckdb,chdb] [--keep DIRECTORY]

A page's time is server-side only, with the query cache cleared before each render. A command's time
is the whole process, with no server running. The calls have usage and prompt hashes but no
fingerprints, and alert evaluation does not run. The last table is for high cardinality on DuckDB,
at two sizes: 1,000 features and a unique prompt hash on every call. `--keep` saves the databases,
with their miss classifications, for the next run.
"""

import argparse
import logging
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from sqlalchemy import literal, select
from streamlit.testing.v1 import AppTest

from cachewatch.call import HOUR_US, Call, get_now_us
from cachewatch_alerts.notification.config import AlertsConfig
from cachewatch_alerts.service import AlertService
from cachewatch_analysis import misses, rollup
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_app.app_context import open_store
from cachewatch_app.settings import AppSettings
from cachewatch_dashboard.context import DashboardContext
from cachewatch_dashboard.page_context import run_cached_query
from cachewatch_ingest import otlp
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.store.schema import calls
from tests.support import otlp_load
from tests.support.measurement import measure_wall_time_s
from tests.support.processes import CliRunner

PAGES = ("overview", "feature", "releases", "misses", "alerts", "setup")
COMMANDS = (
    "report --since 30d",
    "report --by prompt_hash",
    "why --since 30d",
    "doctor",
    "compare v118 v119 --feature feature-3",
    "whatif --latest 1000 --feature feature-3",
)
_REPEAT_COUNT = 3
_SMALL_CALL_COUNT = 100_000
_HIGH_CARDINALITY_CALL_COUNTS = 120_000, 1_200_000
_VERSION_COUNT = 120
_VERSION_DURATION_US = 6 * HOUR_US
_INSERT_REQUEST_COUNT = 200
_INSERT_BATCH_COUNT = 10


def populate_store(store: CallStore, call_count: int, is_high_cardinality: bool) -> None:
    """Store 40 features of uneven size or, if `is_high_cardinality`, 1,000 with unique hashes.

    Each later version is a copy of the first version's calls.
    """
    rng = random.Random(0)
    start_us = get_now_us() - _VERSION_COUNT * _VERSION_DURATION_US
    calls_per_version = call_count // _VERSION_COUNT
    first_version_calls = []
    for index in range(calls_per_version):
        feature_index, is_hit = int(40 * rng.random() ** 2), rng.random() < 0.95
        if is_high_cardinality:
            feature_index = index % 1000
        first_version_calls.append(
            Call(
                id=str(index),
                start_us=start_us + index * _VERSION_DURATION_US // calls_per_version,
                service=f"service-{feature_index % 8}",
                feature=f"feature-{feature_index}",
                version="v0",
                provider="anthropic",
                model="claude-sonnet-4-5",
                ttft_ms=rng.random() * 900,
                uncached_tokens=rng.randrange(50, 900),
                cache_read_tokens=6000 if is_hit else 0,
                cache_write_tokens=0 if is_hit else 6000,
                prompt_hash=str(index if is_high_cardinality else feature_index),
            )
        )
    store.add_calls(first_version_calls)
    is_first_version = calls.c.start_us < start_us + _VERSION_DURATION_US
    for version_number in range(1, _VERSION_COUNT):
        offset_us = version_number * _VERSION_DURATION_US
        overrides = {
            "start_us": calls.c.start_us + offset_us,
            "end_us": calls.c.end_us + offset_us,
            "version": literal(f"v{version_number}"),
            "key": calls.c.key // 256 + version_number,
        }
        if is_high_cardinality:
            overrides["prompt_hash"] = calls.c.prompt_hash + f"/{version_number}"
        copy_query = select(*(overrides.get(column.name, column) for column in calls.c))
        store.db.insert_from_select(calls, copy_query.where(is_first_version))


def _run_page_script(context, page, times_s):
    # AppTest runs this function's source as a script, without the module's imports.
    from cachewatch_dashboard.layout import render_page
    from tests.support.measurement import measure_wall_time_s

    times_s.append(measure_wall_time_s(lambda: render_page(context, page)))


def time_page_render_s(context: DashboardContext, page: str) -> float:
    run_cached_query.cache_clear()
    times_s: list[float] = []
    app = AppTest.from_function(
        _run_page_script, args=(context, page, times_s), default_timeout=300
    )
    app.query_params["since"] = "30d"
    app.run()
    assert not app.exception, app.exception
    return times_s[0]


def time_in_process_operations(
    store: CallStore, call_count: int, is_high_cardinality: bool, spool_directory: Path
) -> Iterator[tuple[str, float]]:
    analysis_context = AnalysisContext(store)
    refresh_classifications = partial(misses.refresh_classifications, analysis_context)
    if not store.seq:
        populate_store(store, call_count, is_high_cardinality)
        refresh_rollup = partial(rollup.refresh_rollup, analysis_context)
        yield "roll up all calls, once", measure_wall_time_s(refresh_rollup)
        yield "classify all misses, once", measure_wall_time_s(refresh_classifications)
    refresh_classifications()
    # After its first cycle the service does not evaluate on demand, and `close` stops its threads.
    with closing(AlertService(analysis_context, AlertsConfig(), "")) as alerts:
        alerts.run_cycle(get_now_us())
    context = DashboardContext(analysis_context, alerts, spool_directory, "", is_simulated=False)
    for page in PAGES:
        yield f"{page} page", min(time_page_render_s(context, page) for _ in range(_REPEAT_COUNT))
    calls_by_request = [
        otlp.decode_traces(body, otlp.PROTOBUF_MEDIA_TYPE).calls
        for body in otlp_load.generate_requests(_INSERT_REQUEST_COUNT)
    ]
    batches = [
        [*request_calls for request_calls in calls_by_request[index::_INSERT_BATCH_COUNT]]
        for index in range(_INSERT_BATCH_COUNT)
    ]
    yield (
        f"store {sum(map(len, batches)):,} more, in {len(batches)} batches",
        measure_wall_time_s(lambda: list(map(store.add_calls, batches))),
    )
    refresh_classifications()


def time_operations(
    directory: Path, engine: str, call_count: int, is_high_cardinality: bool
) -> Iterator[tuple[str, float]]:
    """Yield the name and wall time in seconds of each page, command and database operation."""
    cli_runner = CliRunner(directory)
    data_directory = cli_runner.data_directory
    data_directory.mkdir(parents=True, exist_ok=True)
    database_url = f"chdb://{directory / 'chdb'}" if engine == "chdb" else None
    with closing(open_store(AppSettings(data=data_directory, database_url=database_url))) as store:
        yield from time_in_process_operations(
            store, call_count, is_high_cardinality, data_directory / "spool"
        )

    def run_command(command: str) -> None:
        result = cli_runner.run(*command.split(), CACHEWATCH_DATABASE_URL=database_url or "")
        assert not result.stderr, result.stderr

    for command in COMMANDS:
        times_s = [measure_wall_time_s(partial(run_command, command)) for _ in range(_REPEAT_COUNT)]
        yield command, min(times_s)


def print_table(
    root_directory: Path, engine: str, call_counts: tuple[int, int], *, is_high_cardinality: bool
) -> None:
    label = f"{engine}-high-cardinality" if is_high_cardinality else engine
    print(f"{label + ', seconds':44}{call_counts[0]:>10,}{call_counts[1]:>12,}{'ratio':>7}")
    small_results, large_results = (
        time_operations(
            root_directory / f"{label}-{call_count}", engine, call_count, is_high_cardinality
        )
        for call_count in call_counts
    )
    small_times_s = dict(small_results)
    for name, large_s in large_results:
        small_s = small_times_s.get(name, float("nan"))
        print(f"{name:44}{small_s:10.2f}{large_s:12.2f}{large_s / small_s:7.1f}", flush=True)


def main() -> None:
    logging.disable(logging.WARNING)  # Streamlit logs warnings when it runs without a server.
    parser = argparse.ArgumentParser()
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--engines", default="duckdb,chdb")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = (options.keep or Path(temporary_directory)).absolute()
        call_counts = (_SMALL_CALL_COUNT, options.calls)
        for engine in filter(None, options.engines.split(",")):
            print_table(root_directory, engine, call_counts, is_high_cardinality=False)
        print_table(
            root_directory, "duckdb", _HIGH_CARDINALITY_CALL_COUNTS, is_high_cardinality=True
        )


if __name__ == "__main__":
    main()
