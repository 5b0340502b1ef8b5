import json
import os
import time
import tomllib

import pytest

from cachewatch.call import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    CallFlag,
    DroppedCalls,
    SourceLayer,
    get_now_us,
)
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.spool_directory import SpoolDirectory
from cachewatch.spool_format import encode_record
from cachewatch_analysis import rollup
from cachewatch_analysis.doctor import run_diagnostics
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.prices import CustomPrice, PriceResolver
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest import otlp
from tests.support.calls import NOON_US, make_call, make_log_line
from tests.support.spans import CAPTURES_DIRECTORY

UNREPORTED_FIELDS = dict.fromkeys(["uncached_tokens", "cache_read_tokens", "cache_write_tokens"])


def make_healthy_call(**fields):
    call = make_call(**{"version": "v1", "source": "hook"} | fields)
    fill_fingerprint(call, {"system": "Answer briefly.", "messages": []})
    return call


@pytest.fixture
def doctor(analysis_context, tmp_path):
    def store_and_diagnose(*calls, **labels):
        assert analysis_context.store.add_calls(calls).rejections == []
        return run_diagnostics(
            analysis_context, CallFilter().with_labels(**labels), tmp_path / "spool"
        )

    return store_and_diagnose


def get_problem_kinds(report):
    return [problem.kind for problem in report.problems]


def test_no_calls_problem_shows_setup_snippet_or_mentions_filters(doctor):
    (problem,) = doctor().problems
    assert "cachewatch.instrument()" in problem.snippet
    assert "filters" in doctor(make_healthy_call(), service=("other",)).problems[0].summary


def test_healthy_and_failed_calls_have_no_problems(doctor):
    failed_call = make_healthy_call(status="error", start_us=NOON_US + 5, **UNREPORTED_FIELDS)
    report = doctor(
        make_healthy_call(), failed_call, make_healthy_call(service="mail", source="ai")
    )
    assert report.problems == []
    assert (report.call_count, report.unreported_call_count, report.last_call_us) == (
        3,
        1,
        NOON_US + 5,
    )
    assert [
        (summary.service, summary.source, summary.call_count, summary.unreported_call_count)
        for summary in report.source_summaries
    ] == [
        ("mail", "ai", 1, 0),
        ("shop", "hook", 2, 1),
    ]


@pytest.mark.parametrize(
    ("fields", "kind", "expected_text"),
    [
        (
            UNREPORTED_FIELDS | {"flags": CallFlag.STREAM_WITHOUT_USAGE},
            "stream_without_usage",
            "include_usage",
        ),
        (
            UNREPORTED_FIELDS | {"flags": CallFlag.ATTRIBUTES_DROPPED},
            "attributes_dropped",
            "COUNT_LIMIT",
        ),
        (UNREPORTED_FIELDS | {"unreported_input_tokens": 9}, "no_cache_counts", "vLLM"),
        ({"unreported_input_tokens": 9}, "compaction", "instrument()"),
        (UNREPORTED_FIELDS, "no_usage", "usage object"),
        (UNREPORTED_FIELDS | {"status": "aborted"}, "aborted", "to the end"),
        ({"flags": CallFlag.SAMPLED}, "sampled", "OTEL_TRACES_SAMPLER"),
        ({"version": None}, "no_version", "service.version"),
        ({"feature": "untagged"}, "no_feature", "cachewatch.feature"),
        ({"service": "unknown"}, "no_service", "OTEL_SERVICE_NAME"),
        ({"model": "unknown"}, "no_model", "gen_ai.request.model"),
        ({"model": "house-llm"}, "unpriced_model", "[[prices]]"),
        ({"reported_cost_usd": 0.02}, "cost_disagrees", "cachewatch.toml"),
        ({"start_us": get_now_us() + 3 * HOUR_US}, "wrong_clock", "clocks"),
    ],
)
@pytest.mark.duckdb_only
def test_each_problem_kind_is_reported_with_its_fix(doctor, fields, kind, expected_text):
    (problem,) = doctor(
        make_healthy_call(), make_healthy_call(**fields), make_healthy_call(**fields)
    ).problems
    assert (problem.kind, problem.call_count) == (kind, 2)
    assert expected_text in f"{problem.fix} {problem.snippet}"


def test_captured_spans_report_missing_fields(doctor):
    names = ("otel-1.3b0-chat-streamnousage", "openinference-1.4.14-gemini-contentlong")
    bodies = [(CAPTURES_DIRECTORY / f"{name}.json").read_bytes() for name in names]
    report = doctor(*(call for body in bodies for call in otlp.decode_traces_json(body).calls))
    assert get_problem_kinds(report) == [
        "stream_without_usage",
        "attributes_dropped",
        "no_feature",
        "no_fingerprint",
    ]


def test_matching_reported_cost_is_not_a_problem(doctor):
    assert doctor(make_healthy_call(reported_cost_usd=0.00915 + 50 * 15e-6)).problems == []


def test_price_snippet_resolves_unpriced_model(doctor, store, tmp_path):
    report = doctor(make_healthy_call(model='my "own" model[1]'))
    assert (report.unpriced_call_count, report.source_summaries[0].unpriced_call_count) == (1, 1)
    prices = [CustomPrice(**row) for row in tomllib.loads(report.problems[0].snippet)["prices"]]
    priced_context = AnalysisContext(store, PriceResolver(prices))
    assert run_diagnostics(priced_context, CallFilter(), tmp_path).problems == []


def test_dropped_calls_are_summed_by_reason(doctor, store):
    store.add_dropped_calls(
        [DroppedCalls(name, NOON_US, "shop", "spool full", 20) for name in "ab"]
    )
    store.add_calls([make_healthy_call(start_us=5)])
    spool_problem, rejection_problem = doctor(make_healthy_call()).problems
    assert (spool_problem.call_count, rejection_problem.call_count) == (40, 1)
    assert "cachewatch serve" in spool_problem.fix
    assert "before the year 2000" in rejection_problem.summary
    assert get_problem_kinds(doctor(make_healthy_call(service="mail"), service=("mail",))) == []


def test_spool_is_reported_as_backlog_only_when_old(doctor, tmp_path):
    SpoolDirectory(tmp_path / "spool").append_records(encode_record(make_healthy_call()))
    report = doctor(make_healthy_call())
    assert report.spool_bytes > 0 and report.problems == []
    for path in (tmp_path / "spool").iterdir():
        os.utime(path, (time.time() - 600,) * 2)
    assert get_problem_kinds(doctor()) == ["spool_backlog"]


def test_slow_clock_is_distinguished_from_log_import(doctor, store, monkeypatch):
    for minute in range(25):
        arrival_us = NOON_US + minute * MINUTE_US
        monkeypatch.setattr(
            "cachewatch_ingest.store.call_store.get_now_us", lambda now_us=arrival_us: now_us
        )
        late_fields = {"start_us": arrival_us - HOUR_US}
        store.add_calls(
            [
                make_healthy_call(service="slow", distance=SourceLayer.WIRE.value, **late_fields),
                make_healthy_call(**late_fields),
            ]
        )
    assert [(problem.kind, problem.service) for problem in doctor().problems] == [
        ("wrong_clock", "slow")
    ]


def test_large_database_is_examined_by_latest_calls(doctor, monkeypatch):
    monkeypatch.setattr(rollup, "_RECENT_CALL_COUNT", 3)
    old_calls = [make_healthy_call(start_us=NOON_US - DAY_US, version=None) for _ in range(5)]
    inactive_service_call = make_healthy_call(
        start_us=NOON_US - DAY_US, service="nightly", flags=CallFlag.SAMPLED
    )
    report = doctor(*old_calls, inactive_service_call, *(make_healthy_call() for _ in range(4)))
    assert (report.call_count, report.examined_call_count) == (10, 5)
    assert [(problem.kind, problem.service) for problem in report.problems] == [
        ("sampled", "nightly")
    ]


def test_doctor_command_prints_text_and_json(cli_runner):
    lines = [make_log_line(model="house\x1b[2Jllm"), make_log_line(usage=None)]
    (cli_runner.working_directory / "calls.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert cli_runner.run("import", "calls.jsonl").returncode == 0
    result = cli_runner.run("doctor")
    assert result.returncode == 0
    assert "50.0% without cache token counts, 50.0% without a price" in result.stdout
    assert "[[prices]]" in result.stdout and "\x1b" not in result.stdout
    cli_runner.start_server()
    report = cli_runner.run_json("doctor")
    assert report["arrivals"][0]["last_call_at"] == "2026-12-07T12:00:00+00:00"
    assert {"no_usage", "no_version", "unpriced_model"} < {
        problem["kind"] for problem in report["problems"]
    }
