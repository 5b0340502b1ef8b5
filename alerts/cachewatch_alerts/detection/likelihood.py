"""Log-likelihood ratios (natural logarithm) of a regression against a null hypothesis."""

from collections.abc import Callable, Sequence
from math import exp, log
from typing import Final

from cachewatch_alerts.detection.observations import Observation

# The shares of would-be hits that a break may take, and how common each kind of break is.
_BREAKS: Final = ((0.995, 0.5), (0.72, 0.15), (0.5, 0.15), (0.33, 0.15), (0.15, 0.05))
_MOST_SUPPORT: Final = 300  # No history is trusted to fix a miss rate more exactly than this.


def step(seen: Observation, broken_share: float) -> float:
    """One call's evidence for a break that takes this share of the hits."""
    if seen.missed:
        return log(1 + broken_share * (1 - seen.miss_chance) / seen.miss_chance)
    return log(1 - broken_share)


def likeliest_start(run: Sequence[Observation], broken_share: float) -> int:
    total, best, start = 0.0, 0.0, len(run) - 1
    for at in range(len(run) - 1, -1, -1):
        total += step(run[at], broken_share)
        if total >= best:
            best, start = total, at
    return start


def evidence(
    calls: Sequence[Observation],
    chance_if_innocent: Callable[[Observation], float],
    trust: float = 0,
) -> float:
    """For a break, against an explanation that gives each call a chance of missing.

    A cell with little history soon learns that misses are usual in it. `trust` slows that, as so
    many more calls of history would.
    """
    innocent, hits = 0.0, 0
    chances = []
    surplus: dict[int, tuple[float, int]] = {}
    for seen in calls:
        chance = chance_if_innocent(seen)
        extra, count = surplus.get(seen.cell, (0.0, 0))
        surplus[seen.cell] = (extra + seen.missed - chance, count + 1)
        chance += max(extra, 0.0) / (min(seen.support, _MOST_SUPPORT) + trust + count)
        chance = min(chance, 0.999)
        if seen.missed:
            innocent += log(chance)
            chances.append(seen.miss_chance)
        else:
            innocent += log((1 - chance) / (1 - seen.miss_chance))
            hits += 1
    broken = [
        log(weight) + hits * log(1 - share) + sum(log(p + share * (1 - p)) for p in chances)
        for share, weight in _BREAKS
    ]
    best = max(broken)
    return best + log(sum(exp(value - best) for value in broken)) - innocent


def surplus_share(calls: Sequence[Observation]) -> float:
    """The share of the expected hits that missed."""
    expected_hits = sum(1 - seen.miss_chance for seen in calls)
    return 1 - sum(not seen.missed for seen in calls) / expected_hits
