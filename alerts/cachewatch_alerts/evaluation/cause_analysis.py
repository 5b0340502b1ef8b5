"""The cause and fix of an alert, from the miss classifier that `why` uses.

Stored classifications are not used: they can lag far behind after an import, and they are revised
with calls that ended after the alert fired.
"""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Final

from cachewatch.call import DAY_US, Call
from cachewatch_alerts.detection import Alert
from cachewatch_alerts.evaluation.call_cursor import OrderedCallReader
from cachewatch_alerts.storage.models import AlertExplanation
from cachewatch_analysis.misses import finding_messages
from cachewatch_analysis.misses.classifier_state import PromptIndex
from cachewatch_analysis.misses.miss_classifier import MissClassifier
from cachewatch_analysis.misses.tables import CAUSE_COLUMNS, MissedCall
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.schema import calls

# The window ends when the alert fired, and covers the affected calls and their predecessors.
_MAX_CALL_COUNT: Final = 1000
_LOOKBACK_US: Final = DAY_US
_UNKNOWN_EXPLANATION: Final = AlertExplanation(
    "unknown",
    "The recorded calls do not show what changed.",
    "Compare a request from before the change with one from after it: "
    "`cachewatch diff A.json B.json`.",
)


def find_cause(
    analysis_context: AnalysisContext, alert: Alert, reader: OrderedCallReader
) -> AlertExplanation:
    """Classify the misses up to `alert.fired_us`, and describe their dominant cause."""
    condition = (
        (calls.c.service == alert.service)
        & (calls.c.feature == alert.feature)
        & (calls.c.environment == alert.environment)
        & (calls.c.start_us >= alert.began_us - _LOOKBACK_US)
    )
    window_calls = reader.read_latest_calls(
        analysis_context.store, condition, alert.fired_us, _MAX_CALL_COUNT
    )
    classifier = MissClassifier(analysis_context, PromptIndex())
    for call in sorted(window_calls, key=attrgetter("start_us")):
        classifier.classify_call(call)
    avoidable_misses = [
        miss
        for miss in classifier.final_misses + classifier.get_provisional_misses()
        if miss.call_count and miss.cause != "first_use"
    ]
    misses = _select_dominant_misses(alert, window_calls, avoidable_misses)
    if not misses:
        return _UNKNOWN_EXPLANATION
    latest_miss = max(misses, key=attrgetter("time_us"))
    labels = latest_miss.labels
    rule = analysis_context.get_cache_rule(labels["provider"], labels["model"])
    is_never_cached = 2 * sum(miss.is_never_cached for miss in misses) > len(misses)
    return AlertExplanation(
        latest_miss.cause,
        finding_messages.describe_cause(latest_miss, rule, is_never_cached=is_never_cached),
        finding_messages.describe_fix(latest_miss, rule, is_never_cached=is_never_cached),
        latest_miss.part,
        latest_miss.change,
    )


def _select_dominant_misses(
    alert: Alert, window_calls: Sequence[Call], misses: Sequence[MissedCall]
) -> list[MissedCall]:
    """Return the affected `misses` of the cause whose missed tokens per call increased most.

    Ranking by the increase keeps a pre-existing cause from being blamed for a regression.
    """

    def is_affected(start_us: int, version: str | None) -> bool:
        return alert.kind == "waste" or (start_us >= alert.began_us and version == alert.version)

    affected_call_count = sum(is_affected(call.start_us, call.version) for call in window_calls)
    earlier_call_count = sum(call.start_us < alert.began_us for call in window_calls)
    misses_by_cause: dict[object, list[MissedCall]] = defaultdict(list)
    increase_by_cause: dict[object, float] = defaultdict(float)
    for miss in misses:
        cause_key = attrgetter(*CAUSE_COLUMNS)(miss)
        if is_affected(miss.time_us, miss.labels["version"]):
            misses_by_cause[cause_key].append(miss)
            increase_by_cause[cause_key] += miss.missed_tokens / affected_call_count
        elif miss.time_us < alert.began_us:
            increase_by_cause[cause_key] -= miss.missed_tokens / earlier_call_count
    if not misses_by_cause:
        return []
    return misses_by_cause[max(misses_by_cause, key=increase_by_cause.__getitem__)]
