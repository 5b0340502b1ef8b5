"""Checks for models without a price, and for prices that disagree with the provider's costs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from cachewatch.call import UNKNOWN, Call
from cachewatch_analysis.doctor.recent_calls import RecentCallGroup
from cachewatch_analysis.doctor.results import DiagnosticProblem
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_quantity, format_usd
from cachewatch_analysis.prices.custom import format_price_snippet
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import UsageReport
from cachewatch_ingest.store.schema import calls

_MAX_COMPARED_CALLS: Final = 5000
_RELATIVE_COST_TOLERANCE: Final = 0.02  # Providers round the costs that they report.


def is_priced(analysis_context: AnalysisContext, group: RecentCallGroup) -> bool:
    example_call = Call("", group.last_us, provider=group.provider, model=group.model)
    return analysis_context.prices.get_rates(example_call) is not None


def check_unpriced_models(model_report: UsageReport) -> Iterator[DiagnosticProblem]:
    """`model_report` must be grouped by provider and model."""
    for group in sorted(model_report.groups, key=lambda group: -group.totals.unpriced_call_count):
        provider, model = group.group_key["provider"], group.group_key["model"]
        call_count = group.totals.unpriced_call_count
        if call_count and model != UNKNOWN:
            yield DiagnosticProblem(
                kind="unpriced_model",
                call_count=call_count,
                last_seen_us=group.last_us,
                summary=f"Model {model} (provider {provider}) has no price, so costs exclude "
                f"{format_quantity(call_count, 'call')}.",
                fix="Add its price to cachewatch.toml and restart the server. The price also "
                "applies to calls that are already stored.",
                snippet=format_price_snippet(model),
            )


def check_reported_costs(
    analysis_context: AnalysisContext, windows: Sequence[CallFilter]
) -> Iterator[DiagnosticProblem]:
    """Compare the sum of `reported_cost_usd` with the computed cost, for each model."""
    call_costs_by_model: dict[tuple[str, str], list[tuple[Call, float]]] = defaultdict(list)
    for call in _scan_calls_with_reported_cost(analysis_context, windows):
        rates = analysis_context.prices.get_rates(call)
        if rates and rates.output is not None:
            cost_usd = rates.compute_input_cost_usd(call) + (call.output_tokens or 0) * rates.output
            call_costs_by_model[call.provider, call.model].append((call, cost_usd))
    for (provider, model), call_costs in sorted(call_costs_by_model.items()):
        computed_usd = sum(cost_usd for _, cost_usd in call_costs)
        reported_usd = sum(call.reported_cost_usd or 0 for call, _ in call_costs)
        if abs(computed_usd - reported_usd) > _RELATIVE_COST_TOLERANCE * reported_usd:
            yield DiagnosticProblem(
                kind="cost_disagrees",
                call_count=len(call_costs),
                last_seen_us=max(call.start_us for call, _ in call_costs),
                summary=f"For {format_quantity(len(call_costs), 'call')} to {model}, {provider} "
                f"reported a cost of {format_usd(reported_usd)}, but cachewatch computed "
                f"{format_usd(computed_usd)} ({computed_usd / reported_usd - 1:+.0%}). Both "
                "include output tokens.",
                fix="If your route or contract has different prices, set them in cachewatch.toml. "
                "The provider's cost may also include fees for tools.",
                snippet=format_price_snippet(model),
            )


def _scan_calls_with_reported_cost(
    analysis_context: AnalysisContext, windows: Sequence[CallFilter]
) -> Iterator[Call]:
    is_comparable = (calls.c.reported_cost_usd > 0) & calls.c.cache_read_tokens.is_not(None)
    is_comparable &= calls.c.output_tokens.is_not(None)
    newest_first = (calls.c.start_us.desc(), calls.c.key)
    remaining_count = _MAX_COMPARED_CALLS
    for window in windows:
        condition = window.build_condition(calls) & is_comparable
        for batch in analysis_context.store.scan_calls(
            condition, order_by=newest_first, limit=remaining_count
        ):
            remaining_count -= len(batch)
            yield from batch
        if not remaining_count:
            return
