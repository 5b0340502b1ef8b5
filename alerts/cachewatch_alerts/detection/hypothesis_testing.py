"""The test of a run of misses. A regression must be likelier than every null hypothesis.

Each threshold reflects how many opportunities its hypothesis has to cause a false alarm.
"""

from collections.abc import Iterator, Sequence
from math import log
from statistics import median
from typing import Final, Literal

from msgspec import Struct

from cachewatch_alerts.detection import null_hypotheses
from cachewatch_alerts.detection.likelihood import evidence, likeliest_start, surplus_share
from cachewatch_alerts.detection.observations import FIRST_RELEASE_AGE, Observation, bucket_of
from cachewatch_alerts.detection.traffic_profile import TrafficProfile

MIN_MISS_COUNT: Final = 7  # Real providers and real users do produce shorter streaks.
_LEAST_SURPRISING_MISSES: Final = 5.5
_OVER_CHANCE_AT_RELEASE: Final = 6.0
_OVER_CHANCE_ANY_TIME: Final = 8.0
_OVER_INNOCENCE_AT_RELEASE: Final = 4.0
_OVER_INNOCENCE_ANY_TIME: Final = 7.0
_OVER_SHORTER_PROMPT: Final = 6.0
_MOST_FOR_RETRIES: Final = 6.0
_COST_OF_A_SUBSET: Final = 2.0
_LEAST_FALL: Final = 0.04
_CALLS_TO_CALL_IT_SHORTER: Final = 24
_CALLS_TO_CALL_IT_ORDINARY: Final = 60


class DropDecision(Struct, frozen=True):
    """The change began at `onset`. For `ordinary`, the calls before `onset` are healthy."""

    outcome: Literal["break", "shorter_prompt", "ordinary"]
    onset: Observation
    at_release: bool = False


class FalseAlarmOpportunities(Struct, frozen=True):
    """The feature's numbers of calls and deploys, each an opportunity for a false alarm."""

    calls: int
    releases: int


def weigh(
    run: Sequence[Observation], habits: TrafficProfile, had: FalseAlarmOpportunities
) -> DropDecision | None:
    """`run` holds the judged calls under suspicion, and ends in a miss. None means wait."""
    # A short history says too little about single code paths.
    for part in _parts(run) if habits.judged_calls >= _CALLS_TO_CALL_IT_ORDINARY else [run]:
        for start in _onsets(part):
            if not _is_material(part[start:], run):
                continue
            verdict = _weigh_from(part, start, habits, had, is_subset=part is not run)
            if verdict is not None:
                return verdict
    if _is_ordinary(run, habits):
        return DropDecision("ordinary", run[likeliest_start(run, 0.9)])
    return None


def _is_material(calls: Sequence[Observation], run: Sequence[Observation]) -> bool:
    """Whether the calls lost a noticeable part of all the input since they began."""
    lost = sum(seen.usual_read - seen.read for seen in calls)
    since = calls[0].number
    return lost >= _LEAST_FALL * sum(seen.size for seen in run if seen.number >= since)


def _is_ordinary(run: Sequence[Observation], habits: TrafficProfile) -> bool:
    """Whether a long run is a lasting, harmless change in the provider or the traffic."""
    outgrew_history = len(run) >= max(habits.judged_calls, _CALLS_TO_CALL_IT_SHORTER)
    if len(run) < _CALLS_TO_CALL_IT_ORDINARY and not outgrew_history:
        return False
    if sum(seen.missed and habits.is_own_doing(seen) for seen in run) >= 3:
        return False
    surplus = surplus_share(run)
    if (
        surplus < 1.1 * null_hypotheses.PROVIDER_MISS_SHARE
        and null_hypotheses.against_provider(run, habits) < 0
    ):
        return True
    if outgrew_history and surplus < 0.9 and run[0].age >= FIRST_RELEASE_AGE:
        return True  # It is likelier that the feature's first few calls were not typical.
    return (
        len(run) >= 2 * _CALLS_TO_CALL_IT_ORDINARY
        and surplus < 0.6
        and null_hypotheses.against_one_off(run, habits) < 2
    )


def _weigh_from(
    run: Sequence[Observation],
    start: int,
    habits: TrafficProfile,
    had: FalseAlarmOpportunities,
    *,
    is_subset: bool,
) -> DropDecision | None:
    calls = run[start:]
    surprises = [1 - seen.miss_chance for seen in calls if seen.missed]
    if len(surprises) < MIN_MISS_COUNT or sum(surprises) < _LEAST_SURPRISING_MISSES:
        return None
    onset, cost = calls[0], is_subset * _COST_OF_A_SUBSET
    is_backfill = _OVER_CHANCE_ANY_TIME + log(min(had.calls, 5000))
    over_chance, over_innocence = is_backfill, _OVER_INNOCENCE_ANY_TIME
    if had.releases:
        # A release is an opportunity only near its start, and less so with each call.
        releases = log(min(had.releases, 30))
        lateness = 1.5 * log(1 + max(onset.age - 2, 0))
        over_chance = min(is_backfill, _OVER_CHANCE_AT_RELEASE + 1.25 * releases + lateness)
        over_innocence = min(over_innocence, _OVER_INNOCENCE_AT_RELEASE + (releases + lateness) / 2)
    if evidence(calls, lambda seen: seen.miss_chance) < over_chance + cost:
        return None
    paid_more = null_hypotheses.against_shorter_prompt(calls, habits)
    if paid_more < 0.5 and len(calls) >= _CALLS_TO_CALL_IT_SHORTER and not is_subset:
        return DropDecision("shorter_prompt", onset)
    earlier_misses = max(sum(seen.missed - seen.miss_chance for seen in run[:start]), 0)
    over_innocence += min(2 * log(1 + earlier_misses), _MOST_FOR_RETRIES)
    if (
        paid_more >= _OVER_SHORTER_PROMPT
        and null_hypotheses.against_provider(calls, habits) >= over_innocence + cost
        and null_hypotheses.against_traffic(calls, habits) >= over_innocence + cost
        and null_hypotheses.against_one_off(calls, habits) >= over_innocence + cost
    ):
        return DropDecision("break", onset, at_release=over_chance < is_backfill)
    return None


def _parts(run: Sequence[Observation]) -> Iterator[Sequence[Observation]]:
    """The run, then the code paths in it that the last misses may belong to."""
    yield run
    last = run[-1]
    misses = [seen for seen in run if seen.missed][-2 * MIN_MISS_COUNT :]
    buckets = [seen.bucket for seen in misses]
    smallest, largest = min(buckets), max(buckets)
    # A short call cannot show that history is lost: it has next to none.
    smallest = max(smallest, bucket_of(int(1.25 * median(seen.read for seen in misses))) + 1)
    for part in (
        [seen for seen in run if seen.prompt == last.prompt and seen.model == last.model],
        [seen for seen in run if smallest <= seen.bucket <= largest],
    ):
        if MIN_MISS_COUNT <= len(part) <= 0.85 * len(run):
            yield part


def _onsets(run: Sequence[Observation]) -> list[int]:
    """The likeliest starts of a partial and of a full break, and the first miss."""
    first_miss = next((at for at, seen in enumerate(run) if seen.missed), 0)
    return list(dict.fromkeys([likeliest_start(run, 0.4), likeliest_start(run, 0.9), first_miss]))
