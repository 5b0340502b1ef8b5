"""The analysis finds each fault that the demo's traffic simulates."""

from cachewatch.call import DAY_US
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import query_miss_findings
from cachewatch_analysis.totals import query_usage_report
from cachewatch_analysis.whatif import compare_scenarios
from cachewatch_app.demo.traffic import simulate_calls
from tests.support.calls import NOON_US


def test_analysis_finds_each_simulated_fault(analysis_context):
    calls = list(simulate_calls(NOON_US))
    assert not analysis_context.store.add_calls(calls).rejections
    assert all(NOON_US - 7 * DAY_US <= call.start_us < call.end_us <= NOON_US for call in calls)

    report = query_usage_report(
        analysis_context,
        CallFilter().with_labels(service=("helpdesk", "devtools")),
        ("feature", "version"),
    )
    hit_ratios = {tuple(row.group_key.values()): row.totals.hit_ratio for row in report.groups}
    regressed_versions = {
        (feature, version)
        for (feature, version), ratio in hit_ratios.items()
        if feature in ("support-reply", "code-review") and ratio < 0.8
    }
    assert regressed_versions == {("support-reply", "v42"), ("code-review", "2.8.0")}

    top_findings = {
        (finding.feature, finding.cause, finding.change)
        for finding in query_miss_findings(analysis_context, CallFilter())[:4]
    }
    assert top_findings == {
        ("support-reply", "prefix_changed", "timestamp"),
        ("code-review", "prefix_changed", "order"),
        ("ticket-triage", "no_breakpoint", None),
        ("runbook-answers", "expired", None),
    }

    whatif_by_feature = {
        result.feature: result for result in compare_scenarios(analysis_context, CallFilter(), 1000)
    }
    assert whatif_by_feature["runbook-answers"].recommended_scenario_name == "1h"
    assert whatif_by_feature["support-reply"].recommended_scenario_name == "fixed"
    assert (
        whatif_by_feature["review-digest"].unpriced_call_count
        == whatif_by_feature["review-digest"].call_count
    )
    assert whatif_by_feature["product-search"].unreported_call_count > 0
