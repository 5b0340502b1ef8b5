"""Benign events that resemble a regression, and the log-likelihood ratio against each."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median
from typing import Final

from cachewatch.call import MINUTE_US
from cachewatch_alerts.detection.likelihood import evidence, likeliest_start
from cachewatch_alerts.detection.observations import LATER_TURN, SHORTEST_LIFETIME_US, Observation
from cachewatch_alerts.detection.traffic_profile import TrafficProfile, mean_gap_us

PROVIDER_MISS_SHARE: Final = 0.2
_TRUST: Final = 20  # These explanations allow for extra misses already.
_ROLLOVER_STEP_US: Final = 30 * MINUTE_US  # Midnight somewhere.
_NEW_RELEASE_CALLS: Final = 20
_SHORTER_CONVERSATIONS: Final = 4  # How many times more of the calls may be first turns.
_EARLY_RETURNS: Final = 0.2  # Of a busy feature's calls, the least whose threads have come round.


def against_provider(calls: Sequence[Observation], habits: TrafficProfile) -> float:
    """A provider that has begun to miss at random."""

    def chance(seen: Observation) -> float:
        if seen.missed and habits.is_own_doing(seen):
            return seen.miss_chance
        if habits.has_fixed_prefix and not seen.gap_class:  # Its usual misses are the provider's.
            return max(seen.miss_chance + 0.05 * (1 - seen.miss_chance), PROVIDER_MISS_SHARE)
        return seen.miss_chance + PROVIDER_MISS_SHARE * (1 - seen.miss_chance)

    return evidence(calls, chance, _TRUST)


def against_traffic(calls: Sequence[Observation], habits: TrafficProfile) -> float:
    """More new conversations, by a surge or by shorter ones, or a lull in which tenants go cold."""
    if habits.has_fixed_prefix or _deep_share(calls, habits) > 0.7:
        return float("inf")  # None of these takes the shared prefix away.
    surge = max(habits.quiet_us / max(mean_gap_us([seen.quiet_us for seen in calls[1:]]), 1), 1)
    gaps_us = [seen.gap_us for seen in calls if seen.turn != LATER_TURN]
    lull = min(habits.gap_us / max(mean_gap_us(gaps_us), 1), 1.0)
    newcomers = 1 + (surge - 1) / max(fmean(seen.miss_chance for seen in calls), 0.1)
    explanations: list[Callable[[float], float]] = [
        lambda p: min(_with_odds(p, newcomers), 1 - (1 - p) / surge),
        lambda p: p**lull,
    ]
    if calls[0].age > _NEW_RELEASE_CALLS:
        explanations.append(lambda p: _with_odds(p, _SHORTER_CONVERSATIONS))

    def against(explain: Callable[[float], float]) -> float:
        def chance(seen: Observation) -> float:
            return seen.miss_chance if seen.turn == LATER_TURN else explain(seen.miss_chance)

        return evidence(calls, chance, _TRUST)

    return min(map(against, explanations))


def _with_odds(chance: float, times: float) -> float:
    return chance * times / (chance * times + 1 - chance)


def _deep_share(calls: Sequence[Observation], habits: TrafficProfile) -> float:
    """The share of the misses that lost more than a conversation's own history."""
    misses = [seen for seen in calls if seen.missed]
    deep = [s for s in misses if habits.is_own_doing(s) or habits.lost_shared_prefix(s)]
    return sum(1 - s.miss_chance for s in deep) / sum(1 - s.miss_chance for s in misses)


def against_one_off(calls: Sequence[Observation], habits: TrafficProfile) -> float:
    """A single edit or date rollover, after which each live thread misses once."""
    onsets = {0, likeliest_start(calls, 0.9), _densest_start(calls)}
    return min(
        _TransientEventHypothesis(calls, onset, habits).evidence_against() for onset in onsets
    )


def against_shorter_prompt(calls: Sequence[Observation], habits: TrafficProfile) -> float:
    """A prompt that got shorter: calls then read less, but pay for no more than before."""
    missed = [seen for seen in calls if seen.missed]
    usual = habits.unreads
    if (
        not usual
        or 3 * sum(seen.read > 0 for seen in missed) < len(missed)
        or median(seen.size - seen.read for seen in missed) > 1.2 * habits.largest_usual_unread
    ):
        return float("inf")
    unreads = habits.unreads_since(calls)
    rank = fmean(bisect_left(usual, u) + bisect_right(usual, u) for u in unreads) / 2 / len(usual)
    # Half the square of the rank-sum test's z.
    return 6 * max(rank - 0.5, 0.0) ** 2 / (1 / len(unreads) + 1 / len(usual))


def _densest_start(calls: Sequence[Observation]) -> int:
    """Where the stretch with the most misses over hits begins."""
    total, best, start, best_start = 0, 0, 0, 0
    for at, seen in enumerate(calls):
        if total <= 0:
            total, start = 0, at
        total += 1 if seen.missed else -1
        if total > best:
            best, best_start = total, start
    return best_start


class _TransientEventHypothesis:
    def __init__(self, calls: Sequence[Observation], onset: int, habits: TrafficProfile) -> None:
        self._calls, self._onset, self._habits = calls, onset, habits
        first = calls[onset]
        since_midnight_us = first.start_us % _ROLLOVER_STEP_US
        rollover = first.age > 2 and since_midnight_us <= first.quiet_us + MINUTE_US
        # A few misses of the shared prefix among many others are the provider's.
        self._any_depth = rollover or _deep_share(calls, habits) < 0.4

    def evidence_against(self) -> float:
        left = [*self._calls[: self._onset], *self._unexplained()]
        return evidence([seen for seen in left if not self._is_new(seen)], self._chance, _TRUST)

    def _lost_only_its_thread(self, seen: Observation) -> bool:
        habits = self._habits
        if not seen.missed or habits.is_own_doing(seen):
            return False
        return self._any_depth or seen.rehashed or not habits.lost_shared_prefix(seen)

    def _is_new(self, seen: Observation) -> bool:
        """Its thread is new to this cache, so there was nothing to read."""
        return self._lost_only_its_thread(seen) and (seen.moved or self._habits.is_orphan(seen))

    def _unexplained(self) -> Iterator[Observation]:
        began_us = self._calls[self._onset].start_us
        threads, settling_us = self._habits.live_threads
        prompts = self._habits.prompts_in_a_release * 3 // 2  # Rare ones are not in the sample.
        for seen in self._calls[self._onset :]:
            later = seen.turn == LATER_TURN
            repeated = later and seen.previous_turn_us >= began_us
            if seen.missed and seen.novel and prompts and not repeated:
                prompts -= 1
            elif not self._lost_only_its_thread(seen):
                yield seen
            elif later:
                if repeated:
                    yield seen
            elif threads >= 1 and seen.start_us - began_us <= settling_us:
                threads -= 1
            else:
                yield seen

    def _chance(self, seen: Observation) -> float:
        habits, share = self._habits, 1.0
        if seen.turn == LATER_TURN or not self._lost_only_its_thread(seen):
            return seen.miss_chance
        # In a rollout, a thread's previous turn may have warmed the other version's prompt.
        if not habits.has_fixed_prefix and not habits.kept_its_prompt(seen):
            share = seen.share
        since_us = seen.start_us - self._calls[self._onset].start_us
        if habits.is_busy and since_us <= SHORTEST_LIFETIME_US:
            share *= _EARLY_RETURNS
        return 1 - share * (1 - seen.miss_chance)
