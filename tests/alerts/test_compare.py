"""`compare_releases` on a real store, and the exit status of `cachewatch compare`."""

import json
from contextlib import closing
from random import Random

import pytest

from cachewatch_alerts.comparison.release_comparison import compare_releases
from cachewatch_analysis.filtering import CallFilter
from cachewatch_ingest.store import CallStore
from tests.support.detector_traffic import TrafficBuilder

EXTRA_USD_PER_MISS = 1800 * (3.75 - 0.30) / 1e6


def store_and_compare(analysis_context, *builders):
    """Store the calls of `builders`, and compare v2 with v1."""
    calls = [*builder.calls for builder in builders]
    assert not analysis_context.store.add_calls(calls).rejections
    return compare_releases(analysis_context, "v1", "v2", CallFilter())


@pytest.mark.parametrize(
    ("traffic", "expected_verdict"),
    [
        (TrafficBuilder().add_healthy_version(20).add_misses(10), "drop"),
        (TrafficBuilder().add_healthy_version(50).add_calls(30, 900, 900, version="v2"), "drop"),
        (TrafficBuilder().add_misses(30).add_healthy_version(50), "drop"),
        (TrafficBuilder().add_healthy_version(50).add_healthy_version(10, "v2"), "ok"),
        (TrafficBuilder().add_healthy_version(50).add_misses(4).add_hits(20, "v2"), "ok"),
        (TrafficBuilder().add_healthy_version(400).add_healthy_version(400, "v2"), "ok"),
        (TrafficBuilder().add_healthy_version(50).add_misses(50, "v1").add_misses(50), "ok"),
        (TrafficBuilder().add_healthy_version(50).add_misses(5), "too_little_data"),
        (TrafficBuilder().add_healthy_version(50).add_healthy_version(4, "v2"), "too_little_data"),
        (TrafficBuilder().add_healthy_version(2).add_misses(50), "too_little_data"),
        (
            TrafficBuilder().add_healthy_version(50).add_misses(30, interval_s=900),
            "too_little_data",
        ),
        (TrafficBuilder().add_healthy_version(50).add_unreported_calls(50), "too_little_data"),
        (TrafficBuilder().add_healthy_version(50), "too_little_data"),
        (TrafficBuilder().add_misses(50), "too_little_data"),
    ],
)
@pytest.mark.duckdb_only
def test_compare_returns_expected_verdict(analysis_context, traffic, expected_verdict):
    assert store_and_compare(analysis_context, traffic).verdict == expected_verdict


def test_regressed_feature_is_listed_first_and_can_be_filtered_out(analysis_context):
    large = TrafficBuilder(feature="large").add_healthy_version(500).add_healthy_version(500, "v2")
    small = TrafficBuilder(feature="small").add_healthy_version(3000).add_misses(2000)
    rows = store_and_compare(analysis_context, large, small).features
    assert [row.verdict for row in rows] == ["drop", "ok"]
    row = rows[0]
    assert (row.feature, row.old_call_count, row.new_call_count) == ("small", 3000, 2000)
    assert (row.ratio_before, row.ratio_after) == (pytest.approx(0.9, abs=0.01), 0)
    assert row.lost_usd_per_day == pytest.approx(8640 * EXTRA_USD_PER_MISS, rel=0.02)
    call_filter = CallFilter().with_labels(feature=("large",))
    assert compare_releases(analysis_context, "v1", "v2", call_filter).verdict == "ok"


@pytest.mark.parametrize(("miss_count", "expected_verdict"), [(1, "ok"), (6, "too_little_data")])
def test_rare_feature_prevents_ok_verdict_only_if_suspect(
    analysis_context, miss_count, expected_verdict
):
    healthy = TrafficBuilder().add_healthy_version(50).add_healthy_version(50, "v2")
    rare = TrafficBuilder(feature="rare").add_healthy_version(30).add_misses(miss_count)
    assert store_and_compare(analysis_context, healthy, rare).verdict == expected_verdict


@pytest.mark.parametrize("baseline_call_count", [1, 500])
def test_canary_cost_is_scaled_by_its_traffic_fraction(analysis_context, baseline_call_count):
    traffic, random = TrafficBuilder().add_healthy_version(baseline_call_count), Random(0)
    for _ in range(4000):
        traffic.add_misses(1) if random.random() < 0.1 else traffic.add_hits(1)
    (row,) = store_and_compare(analysis_context, traffic).features
    assert row.lost_usd_per_day == pytest.approx(864 * EXTRA_USD_PER_MISS, rel=0.2)


def test_staging_only_version_is_compared_with_production(analysis_context):
    traffic = TrafficBuilder().add_healthy_version(50, environment="prod")
    traffic.add_misses(12, environment="staging")
    assert store_and_compare(analysis_context, traffic).verdict == "drop"


def test_each_of_many_features_is_evaluated_on_its_own_calls(analysis_context):
    builders, expected_verdicts = [], {}
    for index in range(60):
        feature, environment = f"feature-{index}", "prod" if index % 3 else None
        traffic = TrafficBuilder(feature=feature, environment=environment)
        traffic.add_healthy_version(30 + index)
        traffic.add_misses(12) if index % 2 else traffic.add_healthy_version(12, "v2")
        builders.append(traffic)
        expected_verdicts[feature, environment] = "drop" if index % 2 else "ok"
    # A second, later group that is compared with the same calls of v1.
    builders[0].add_misses(12, environment="staging")
    expected_verdicts["feature-0", "staging"] = "drop"
    rows = store_and_compare(analysis_context, *builders).features
    assert {(row.feature, row.environment): row.verdict for row in rows} == expected_verdicts


def test_isolated_last_call_does_not_exclude_earlier_calls(analysis_context):
    traffic = TrafficBuilder().add_healthy_version(50).add_misses(4000, interval_s=0.1)
    traffic.add_misses(1, interval_s=36_000)
    assert store_and_compare(analysis_context, traffic).verdict == "drop"


def test_compare_exit_status_reflects_verdict(cli_runner):
    traffic = TrafficBuilder().add_healthy_version(50).add_misses(12).add_healthy_version(12, "v3")
    with closing(CallStore.open(cli_runner.data_directory)) as store:
        store.add_calls(traffic.calls)
    results = [
        cli_runner.run("compare", "v1", *arguments)
        for arguments in (["v2"], ["v3", "--json"], ["v9"], ["v1"])
    ]
    assert [result.returncode for result in results] == [1, 0, 3, 2]
    drop_result, ok_result, unknown_version_result, _ = results
    assert "version v2 has a lower hit ratio than version v1" in drop_result.stdout
    assert json.loads(ok_result.stdout)["features"][0]["new_calls"] == 12
    assert "no calls with version v9" in unknown_version_result.stdout
