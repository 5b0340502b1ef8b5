"""Statistics of a feature's baseline traffic, which bound the misses of a benign event."""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Final

from cachewatch.call import SECOND_US
from cachewatch_alerts.detection.baseline import CacheReadBaseline
from cachewatch_alerts.detection.conversation_inference import count_threads
from cachewatch_alerts.detection.observations import (
    LATER_TURN,
    ROUNDING_TOKENS,
    SHORTEST_LIFETIME_US,
    UNTAGGED_TURN,
    Observation,
)

_BUSY_SETTLING_US: Final = 75 * SECOND_US
_BUSY_CALLS: Final = 160
_RARE_SHARE: Final = 0.05


def mean_gap_us(gaps_us: Sequence[int]) -> float:
    """Pauses in which the cache went cold are no part of the pace."""
    return fmean([gap for gap in gaps_us if gap <= SHORTEST_LIFETIME_US] or [SHORTEST_LIFETIME_US])


def _unreads(calls: Iterable[Observation]) -> list[int]:
    return [s.size - s.read for s in calls if s.read or not (s.gap_class or s.concurrent)]


def _has_tenants(warm: Sequence[Observation], above_tokens: float, lasting_us: float) -> bool:
    """Whether larger reads are other fixed prefixes, which recur, and not growing histories."""
    times_us = defaultdict(list)
    for seen in warm:
        if seen.read > above_tokens:
            times_us[seen.read].append(seen.start_us)
    larger = sum(map(len, times_us.values()))
    # Rounded reads also recur by chance, so they must do so much more often.
    return 0 < 5 * len(times_us) <= larger or any(
        read % (ROUNDING_TOKENS // 2) and len(times) >= 4 and times[-1] - times[0] >= lasting_us
        for read, times in times_us.items()
    )


class TrafficProfile:
    """Computed on demand, only when a run of misses is tested."""

    def __init__(
        self, baseline: CacheReadBaseline, held: Sequence[Observation], lifetime_us: int
    ) -> None:
        self._baseline = baseline
        self.judged_calls = baseline.judged_calls
        self._recent = baseline.recent
        self._held = held
        self._lifetime_us = lifetime_us

    @cached_property
    def has_fixed_prefix(self) -> bool:
        """If many warm calls read nothing, the commonest prefix is just one of several."""
        if not self._baseline.has_fixed_prefix:
            return False
        warm = [seen for seen in self._judged if not seen.gap_class]
        return sum(seen.missed for seen in warm) <= 0.35 * len(warm)

    def kept_its_prompt(self, seen: Observation) -> bool:
        """Whether another version is known to send the same static prefix."""
        return bool(self._versions_by_prompt.get(seen.prompt, set()) - {seen.version})

    @cached_property
    def _versions_by_prompt(self) -> dict[str | None, set[str]]:
        versions: dict[str | None, set[str]] = defaultdict(set)
        for seen in self._recent:
            if seen.prompt is not None:
                versions[seen.prompt].add(seen.version)
        return dict(versions)

    def is_orphan(self, miss: Observation) -> bool:
        """Whether no live call was near enough in size to be the turn before this one."""
        if miss.turn != UNTAGGED_TURN or self.has_fixed_prefix or self.is_busy:
            return False
        by_size, sizes = self._by_size
        step = self.largest_usual_unread + 2 * ROUNDING_TOKENS
        near = by_size[bisect_left(sizes, miss.size - 2 * step) : bisect(sizes, miss.size + step)]
        alive_us = max(self._lifetime_us, miss.gap_us)
        return not any(0 < miss.start_us - seen.start_us <= alive_us for seen in near)

    @cached_property
    def _by_size(self) -> tuple[list[Observation], list[int]]:
        calls = sorted([*self._recent, *self._held], key=lambda seen: seen.size)
        return calls, [seen.size for seen in calls]

    @cached_property
    def prompts_in_a_release(self) -> int:
        by_version = defaultdict(set)
        for seen in self._recent:
            by_version[seen.version].add(seen.prompt)
        return max(map(len, by_version.values()), default=1)

    @cached_property
    def _judged(self) -> list[Observation]:
        return [seen for seen in self._recent if seen.judged]

    @cached_property
    def _novel_is_rare(self) -> bool:
        return sum(s.novel for s in self._judged) <= _RARE_SHARE * len(self._judged)

    @cached_property
    def _unwritten_is_rare(self) -> bool:
        return sum(s.unwritten for s in self._judged) <= _RARE_SHARE * len(self._judged)

    def is_own_doing(self, miss: Observation) -> bool:
        """Whether the request shows the fault, so that no provider or traffic can be blamed."""
        if miss.stranded and miss.version not in self._versions_that_hit:
            return True
        return (miss.novel and self._novel_is_rare) or (miss.unwritten and self._unwritten_is_rare)

    @cached_property
    def _versions_that_hit(self) -> set[str]:
        return {seen.version for seen in self._held if seen.is_hit}

    def lost_shared_prefix(self, miss: Observation) -> bool:
        """Whether it read less than even a new conversation does."""
        return not miss.novel and miss.read < 0.75 * self._shared_prefix_tokens

    @cached_property
    def _shared_prefix_tokens(self) -> int:
        """The smallest read that keeps recurring exactly, or 0 when there is none."""
        warm = [
            seen
            for seen in self._recent
            if seen.turn != LATER_TURN and (seen.read or not (seen.gap_class or seen.concurrent))
        ]
        reads = sorted(seen.read for seen in warm if seen.read)
        if not reads:
            return 0
        if self.has_fixed_prefix:
            return reads[len(reads) // 10]
        times_us = defaultdict(list)
        for seen in warm:
            if 0 < seen.read <= 1.3 * reads[0]:
                times_us[seen.read].append(seen.start_us)
        found = max(times_us.values(), key=len)
        # One conversation can repeat a read too, but not for long.
        lasting_us = min(0.7 * (warm[-1].start_us - warm[0].start_us), 4 * SHORTEST_LIFETIME_US)
        lasting = len(found) > 1 and found[-1] - found[0] >= lasting_us
        common = 2 * len(found) >= len(warm) - len(reads)
        shared = lasting and common and not _has_tenants(warm, 1.3 * reads[0], lasting_us)
        return reads[0] if shared else 0

    @cached_property
    def quiet_us(self) -> float:
        # The start of a surge soon fills the recent calls.
        lately_us = mean_gap_us([seen.quiet_us for seen in self._recent])
        return max(lately_us, self._baseline.quiet_us)

    @cached_property
    def gap_us(self) -> float:
        return mean_gap_us([seen.gap_us for seen in self._recent if seen.turn != LATER_TURN])

    @cached_property
    def unreads(self) -> list[int]:
        return sorted(_unreads(self._recent))

    @cached_property
    def largest_usual_unread(self) -> int:
        unreads = sorted(seen.size - seen.read for seen in self._judged if not seen.missed)
        return unreads[len(unreads) * 97 // 100] if unreads else 0

    @cached_property
    def is_busy(self) -> bool:
        """Whether there may be more threads than the recent calls can show."""
        calls = self._recent if len(self._recent) >= _BUSY_CALLS else [*self._recent, *self._held]
        if self.has_fixed_prefix or len(calls) < _BUSY_CALLS:
            return False
        return 0 <= calls[-1].start_us - calls[-_BUSY_CALLS].start_us < SHORTEST_LIFETIME_US

    def unreads_since(self, calls: Sequence[Observation]) -> list[int]:
        """Of all the warm calls that these were picked from, so that the pick does not bias it."""
        versions = {seen.version for seen in calls}
        return _unreads(
            s for s in self._held if s.number >= calls[0].number and s.version in versions
        )

    @cached_property
    def live_threads(self) -> tuple[float, int]:
        """How many cache entries are in use, and how soon all of them would be used again."""
        if self.has_fixed_prefix or not self._recent:
            return 1, self._lifetime_us
        if self.is_busy:
            return float("inf"), _BUSY_SETTLING_US
        return count_threads(self._recent, self._lifetime_us)
