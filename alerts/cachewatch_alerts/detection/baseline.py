"""A feature's baseline: its cache read tokens and miss rates while caching works."""

from bisect import bisect_left
from typing import Final

from msgspec import Struct, field

from cachewatch_alerts.detection.observations import (
    COLD,
    GAP_LIMITS_US,
    SHORTEST_LIFETIME_US,
    Observation,
    bucket_of,
)

# A call is a miss if its cache read is below the expected one by this fraction of its input.
MISS_THRESHOLD_FRACTION: Final = 0.15
SAME_READ_TOKENS: Final = 32
_LEAST_MISS_CHANCE: Final = 0.01
_PRIOR_CALLS: Final = 4.0
_NEIGHBOUR_CALLS: Final = 12  # The most that the next size lends to a cell with little history.
_LEAST_CALLS: Final = 2
_SETTLED_CALLS: Final = 40
_USUAL_SLACK: Final = 0.2
_MEMORY_CALLS: Final = 600
_PROFILE_SAMPLES: Final = 24
_RECENT_CALLS: Final = 192
_RISE_SLACK: Final = 0.3
_RISEN: Final = 7.0
_CALLS_KEPT_AFTER_A_RISE: Final = 10
_BUCKETS: Final = 128
_GAP_CLASSES: Final = 8


class DecayingRate(Struct, array_like=True, gc=False):
    """The ratio `part / whole`, in which the weight of old observations decays."""

    part: float = 0.0
    whole: float = 0.0
    count: float = 0.0

    def add(self, part: float, whole: float = 1.0) -> None:
        self.part += part
        self.whole += whole
        self.count += 1
        if self.count > _MEMORY_CALLS:
            self.fade(0.75)

    def fade(self, to_share: float) -> None:
        self.part *= to_share
        self.whole *= to_share
        self.count *= to_share


_NO_RATE: Final = DecayingRate()


class _SizeBucketProfile(Struct, array_like=True):
    """Token counts of the calls in one size bucket.

    A fixed prefix bounds the tokens read from the cache; a conversation bounds those not read.
    """

    reads: list[int] = field(default_factory=list)
    unreads: list[int] = field(default_factory=list)
    full_read: int = 0
    small_unread: int = 0
    added: int = 0

    def add(self, read: int, unread: int) -> None:
        self.reads.append(read)
        self.unreads.append(unread)
        self.added += 1
        if self.added <= _PROFILE_SAMPLES // 2 or not self.added % (_PROFILE_SAMPLES // 2):
            del self.reads[:-_PROFILE_SAMPLES], self.unreads[:-_PROFILE_SAMPLES]
            count = len(self.reads)
            self.full_read = sorted(self.reads)[count * 9 // 10]
            self.small_unread = sorted(self.unreads)[count // 4]


class CacheReadBaseline(Struct, array_like=True):
    """Expected cache reads and miss rates by cell: turn type, gap class and size bucket."""

    profiles: dict[int, _SizeBucketProfile] = field(default_factory=dict)
    misses: dict[int, DecayingRate] = field(default_factory=dict)  # Bucket 0 pools all sizes.
    ratios: dict[int, DecayingRate] = field(default_factory=dict)
    overall: DecayingRate = field(default_factory=DecayingRate)
    recent: list[Observation] = field(default_factory=list)
    calls: int = 0
    judged_calls: int = 0
    quiet_us: float = 0.0  # The mean pause between calls while warm, over a longer time.
    has_fixed_prefix: bool = False
    rise: float = 0.0  # A cumulative sum of what calls read above the usual.

    @property
    def ratio(self) -> float | None:
        return self.overall.part / self.overall.whole if self.overall.whole else None

    def judge(self, seen: Observation, lifetime_us: int) -> None:
        """Say whether the call missed, and how likely that was."""
        size = seen.size
        bucket = seen.bucket = bucket_of(size)
        pool = (seen.turn * _GAP_CLASSES + seen.gap_class) * _BUCKETS
        seen.cell = pool + bucket
        if seen.concurrent or seen.gap_class == COLD:
            return
        row = seen.turn * _BUCKETS
        profile = self.profiles.get(row + bucket) or self._nearest_profile(row, bucket)
        if profile is None:
            return
        expected = min(profile.full_read, size - profile.small_unread)
        if 0 < seen.previous_turn_size < expected:
            expected = seen.previous_turn_size
        if expected < MISS_THRESHOLD_FRACTION * size:
            return
        seen.judged = True
        seen.missed = expected - seen.read >= MISS_THRESHOLD_FRACTION * size
        own = self.misses.get(seen.cell, _NO_RATE)
        if own.whole >= _SETTLED_CALLS:
            seen.support, chance = own.whole, (own.part + 0.3) / (own.whole + 1)
        else:
            chance = self._borrowed_chance(seen, own, pool, lifetime_us)
            # Calls from before the cell could be judged still show what is usually read.
            chance = max(chance, 1 - self.usual_read(seen) / expected - _USUAL_SLACK)
        seen.miss_chance = min(max(chance, _LEAST_MISS_CHANCE), 1 - _LEAST_MISS_CHANCE)

    def _borrowed_chance(
        self, seen: Observation, own: DecayingRate, pool: int, lifetime_us: int
    ) -> float:
        """A young cell leans on the next sizes, then on all sizes, then on the cache's rules."""
        misses = self.misses
        pooled = misses.get(pool, _NO_RATE)
        warm = misses.get(seen.turn * _GAP_CLASSES * _BUCKETS, _NO_RATE)
        if not seen.gap_class:
            prior = 0.3 if pooled.whole >= _LEAST_CALLS else 1.0
        elif GAP_LIMITS_US[seen.gap_class] <= lifetime_us:
            prior = (warm.part + 0.3) / (warm.whole + 1)
        else:
            prior = 1.0
        part, whole = own.part, own.whole
        for neighbour in (misses.get(seen.cell - 1), misses.get(seen.cell + 1)):
            if neighbour is not None:
                weight = min(1.0, _NEIGHBOUR_CALLS / neighbour.whole)
                part += weight * neighbour.part
                whole += weight * neighbour.whole
        seen.support = whole + _PRIOR_CALLS
        chance = (part + _PRIOR_CALLS * (pooled.part + prior) / (pooled.whole + 1)) / seen.support
        return max(chance, 0.3 / (pooled.whole + 1))

    def learn(self, seen: Observation) -> None:
        self.calls += 1
        tally, bucket = seen.tally, seen.bucket
        read, size = (tally.read_tokens, tally.input_tokens) if tally else (seen.read, seen.size)
        seen.tally = None
        rate = _rate(self.ratios, _ratio_row(seen) + bucket)
        if rate.whole:
            self.rise = max(self.rise + read / size - rate.part / rate.whole - _RISE_SLACK, 0.0)
        rate.add(read, size)
        self.overall.add(read, size)
        if seen.judged and not seen.moved:
            self.judged_calls += 1
            _rate(self.misses, seen.cell).add(seen.missed)
            _rate(self.misses, seen.cell - bucket).add(seen.missed)
        if seen.read:
            key = seen.turn * _BUCKETS + bucket
            profile = self.profiles.get(key)
            if profile is None:
                profile = self.profiles[key] = _SizeBucketProfile()
            profile.add(seen.read, seen.size - seen.read)
        if seen.quiet_us <= SHORTEST_LIFETIME_US:
            self.quiet_us += (seen.quiet_us - self.quiet_us) / min(self.calls, _MEMORY_CALLS)
        self.recent.append(seen)
        if self.rise > _RISEN:
            self._start_over()
        if self.calls < 16 or not self.calls % 64:
            del self.recent[:-_RECENT_CALLS]
            self.has_fixed_prefix = _mostly_alike(
                sorted([s.read // SAME_READ_TOKENS for s in self.recent if s.read])
            )

    def usual_read(self, seen: Observation) -> float:
        """What such a call reads on average, its ordinary misses included."""
        key = _ratio_row(seen) + seen.bucket
        for step in (0, -1, 1, -2):
            if (rate := self.ratios.get(key + step)) is not None:
                return seen.size * rate.part / rate.whole
        return seen.size * (self.ratio or 0.0) if seen.judged and seen.missed else seen.read

    def _start_over(self) -> None:
        """The cache has got much better, and that is the standard from now on."""
        for rate in self.misses.values():
            rate.fade(min(1.0, _CALLS_KEPT_AFTER_A_RISE / rate.whole))
        self.ratios, self.overall, self.rise = {}, DecayingRate(), 0.0
        for seen in self.recent[-_CALLS_KEPT_AFTER_A_RISE:]:
            self.overall.add(seen.read, seen.size)
            _rate(self.ratios, _ratio_row(seen) + seen.bucket).add(seen.read, seen.size)

    def _nearest_profile(self, row: int, bucket: int) -> _SizeBucketProfile | None:
        # Much larger calls say nothing of a small one, which may be too short to cache.
        for near in (bucket - 1, bucket + 1, *range(bucket - 2, bucket - 7, -1)):
            if (profile := self.profiles.get(row + near)) is not None:
                return profile
        return None


def _mostly_alike(ordered: list[int]) -> bool:
    """Whether over four fifths are within one of each other. The middle one is then among them."""
    if not ordered:
        return False
    middle = ordered[len(ordered) // 2]
    counts = (bisect_left(ordered, n + 2) - bisect_left(ordered, n) for n in (middle - 1, middle))
    return max(counts) > 0.8 * len(ordered)


def _rate(rates: dict[int, DecayingRate], key: int) -> DecayingRate:
    rate = rates.get(key)
    if rate is None:
        rate = rates[key] = DecayingRate()
    return rate


def _ratio_row(seen: Observation) -> int:
    """By the feature's gap, not the prefix's: a prefix that a break keeps cold is a loss."""
    return (seen.turn * 2 + (seen.quiet_us > SHORTEST_LIFETIME_US)) * _BUCKETS
