"""The `cachewatch whatif` command."""

from pathlib import Path
from typing import Annotated, Final

from typer import Option

from cachewatch.call import BadRecordError
from cachewatch.text import escape_control_characters
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_count, format_percent, format_ttl, format_usd
from cachewatch_analysis.whatif import WhatIfResult, WhatIfScenario
from cachewatch_analysis.whatif.research_traces import replay_trace
from cachewatch_app import options
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import execute_operation
from cachewatch_app.operations.analysis import WhatIfRequest, simulate_scenarios
from cachewatch_app.serializers.analysis import serialize_trace_replay, serialize_whatif_results
from cachewatch_app.terminal import NO_CALLS_MESSAGE, print_json, print_table

_HEADINGS: Final = ("", "scenario", "hit ratio", "input cost", "savings", "reused", "break-even")
_TRACE_TTLS_S: Final = (300, 1800, 3600, 43200, None)


@options.add_filter_options
def run_command(
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
    max_call_count: Annotated[
        int | None,
        Option("--latest", min=1, help="Replay only this many of each feature's latest calls."),
    ] = None,
    trace_path: Annotated[
        Path | None,
        Option("--trace", help="Replay a Mooncake or WEKA trace instead of the stored calls."),
    ] = None,
) -> None:
    """Compare the cost of the same traffic with no caching, each TTL, and the top finding fixed."""
    if trace_path:
        if max_call_count or call_filter != options.ALL_CALLS:
            raise UserError("--trace replays the whole file and accepts no option except --json")
        _print_trace_replay(trace_path, as_json)
        return
    results = execute_operation(simulate_scenarios, WhatIfRequest(call_filter, max_call_count))
    if as_json:
        print_json(serialize_whatif_results(results))
        return
    for result in results:
        _print_feature(result)
    if not results:
        print(NO_CALLS_MESSAGE)


def _print_feature(result: WhatIfResult) -> None:
    title = f"{result.service} / {result.feature}: {result.call_count:,} calls"
    print(escape_control_characters(title))
    rows = [
        [
            "*" if scenario.name == result.recommended_scenario_name else "",
            *_format_scenario_cells(scenario),
        ]
        for scenario in result.scenarios
    ]
    print_table(_HEADINGS, rows, text_column_count=2)
    print(escape_control_characters(result.recommendation))
    if fidelity := result.fidelity:
        print(
            "Replaying the current configuration gives a hit ratio of "
            f"{format_percent(fidelity.replayed_hit_ratio)} against the observed "
            f"{format_percent(fidelity.observed_hit_ratio)}, and matches on "
            f"{format_percent(fidelity.matching_call_fraction, 0)} of calls."
        )
    print(*result.notes, "", sep="\n")


def _format_scenario_cells(scenario: WhatIfScenario) -> list[str]:
    fractions = (scenario.reuse_fraction, scenario.break_even_reuse_fraction)
    return [
        scenario.label,
        format_percent(scenario.hit_ratio),
        format_usd(scenario.input_cost_usd),
        "" if scenario.name == "observed" else format_usd(scenario.saving_usd),
        *("" if fraction is None else format_percent(fraction, 0) for fraction in fractions),
    ]


def _print_trace_replay(path: Path, as_json: bool) -> None:
    try:
        result = replay_trace(path, _TRACE_TTLS_S)
    except BadRecordError as error:
        raise UserError(escape_control_characters(str(error))) from None
    if as_json:
        print_json(serialize_trace_replay(result))
        return
    print(f"{result.request_count:,} requests, {result.input_tokens:,} input tokens")
    rows = [
        [
            format_ttl(ttl_result.ttl_s) if ttl_result.ttl_s else "unlimited",
            format_count(ttl_result.hit_tokens),
            format_percent(ttl_result.hit_ratio, 2),
        ]
        for ttl_result in result.ttl_results
    ]
    print_table(("TTL", "cache read", "hit ratio"), rows)
