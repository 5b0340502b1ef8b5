"""Inference of conversations among calls that have no `conversation` label."""

from collections.abc import Sequence

from cachewatch_alerts.detection.observations import ROUNDING_TOKENS, Observation


def count_threads(calls: Sequence[Observation], lifetime_us: int) -> tuple[int, int]:
    """The threads alive after these calls, and the time in which nearly all take another turn.

    A call continues an earlier, smaller one if it read about as much as that one sent. A wrong
    match changes which thread is alive, but not how many are.
    """
    continued: set[int] = set()
    pauses_us = []
    # Latest first: the oldest calls have lost their true partners, and would take others'.
    for at in range(len(calls) - 1, 0, -1):
        before = _previous_turn(calls, at, continued, lifetime_us) if calls[at].read else None
        if before is not None:
            continued.add(before)
            pauses_us.append(calls[at].start_us - calls[before].start_us)
    settling_us = lifetime_us
    if len(pauses_us) >= 10:
        settling_us = min(settling_us, 2 * sorted(pauses_us)[len(pauses_us) * 9 // 10])
    since_us = calls[-1].start_us - settling_us
    alive = sum(seen.start_us >= since_us and at not in continued for at, seen in enumerate(calls))
    return alive, settling_us


def _previous_turn(
    calls: Sequence[Observation], at: int, continued: set[int], lifetime_us: int
) -> int | None:
    seen = calls[at]
    read, best, best_distance = seen.read, None, seen.size
    for before in range(at - 1, -1, -1):
        earlier = calls[before]
        if seen.start_us - earlier.start_us > lifetime_us:
            break
        if (
            earlier.read <= read <= earlier.size + earlier.output + ROUNDING_TOKENS
            and earlier.size < seen.size
            and abs(earlier.size - read) < best_distance
            and before not in continued
        ):
            best, best_distance = before, abs(earlier.size - read)
    return best
