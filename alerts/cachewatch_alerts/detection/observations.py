"""Observations: calls annotated with the cache state that earlier calls imply."""

from bisect import bisect_left
from typing import Final

from msgspec import Struct, field

from cachewatch.call import HOUR_US, MINUTE_US, SECOND_US, Call
from cachewatch_alerts.detection.costs import LossTotals
from cachewatch_alerts.detection.lru import put_lru_entry

UNTAGGED_TURN: Final = 0
FIRST_TURN: Final = 1  # Or the first since the conversation's cache expired.
LATER_TURN: Final = 2

FIRST_RELEASE_AGE: Final = 10**12  # The first version that was seen did not begin with a release.

SHORTEST_LIFETIME_US: Final = 5 * MINUTE_US
GAP_LIMITS_US: Final = (SHORTEST_LIFETIME_US, 10 * MINUTE_US, 30 * MINUTE_US, HOUR_US, 12 * HOUR_US)
COLD: Final = len(GAP_LIMITS_US)
_NEVER_US: Final = 100 * GAP_LIMITS_US[-1]
_TOGETHER_US: Final = SECOND_US  # Misses that start this close together may share one cause.
ROUNDING_TOKENS: Final = 128
_CALLS_LATELY: Final = 4
_MAX_PREFIXES: Final = 128
_MAX_CONVERSATIONS: Final = 1000


class Observation(Struct, array_like=True, gc=False):
    start_us: int
    size: int
    read: int
    output: int
    version: str
    model: str
    prompt: str | None
    quiet_us: int  # Since the feature's previous call.
    gap_us: int = 0  # Since the last call that could have kept this one's prefix alive.
    gap_class: int = 0
    turn: int = UNTAGGED_TURN
    previous_turn_us: int = 0
    previous_turn_size: int = 0
    moved: bool = False  # Its conversation came from another version or model.
    rehashed: bool = False  # Its conversation came from another prompt hash.
    novel: bool = False  # Its prompt hash is new.
    unwritten: bool = False  # It neither read nor wrote, on a provider that reports writes.
    stranded: bool = False  # Its version is a canary that never hits.
    concurrent: bool = False
    share: float = 1.0

    # Filled in by the baseline.
    bucket: int = 0
    cell: int = 0
    judged: bool = False
    missed: bool = False
    miss_chance: float = 1.0
    support: float = 0.0  # How many calls stand behind that chance.

    # Filled in while it is under suspicion.
    number: int = 0  # Among the feature's calls.
    age: int = 0  # Its version's calls before it.
    usual_read: float = 0.0
    tally: LossTotals | None = None  # With the concurrent calls that followed it.

    @property
    def is_hit(self) -> bool:
        return not self.missed if self.judged else 2 * self.read > self.size

    def absorb(self, later: Observation) -> bool:
        """Take over the tokens and dollars of a call that is no evidence of its own."""
        if self.version != later.version or self.tally is None or later.tally is None:
            return False
        self.tally.add(later.tally)
        return True


def bucket_of(size: int) -> int:
    """Sizes in one bucket differ by less than a factor of 1.42."""
    return (size * size).bit_length()


class _PrefixState(Struct, array_like=True, gc=False):
    last_us: int
    ready_us: int  # When the call that last found it cold had written it.


class _ConversationTurn(Struct, array_like=True, gc=False):
    start_us: int
    size: int
    version: str
    model: str
    prompt: str | None


class RecencyTracker(Struct, array_like=True):
    """When each prefix and each conversation of a feature was last used."""

    prefixes: dict[str, _PrefixState] = field(default_factory=dict)
    models: dict[str, int] = field(default_factory=dict)
    conversations: dict[str, _ConversationTurn] = field(default_factory=dict)
    writers: list[str] = field(default_factory=list)
    last_us: int = -_NEVER_US
    last_size: int = 0
    together_until_us: int = 0
    together_size: int = 0
    lately: list[tuple[int, int]] = field(default_factory=list)  # Sizes and reads.
    conversations_move: bool = False
    calls: int = 0
    threads: float = 0.0

    def sight(
        self, call: Call, size: int, read: int, lifetime_us: int, stranded: bool
    ) -> Observation:
        start_us = call.start_us
        seen = Observation(
            start_us,
            size,
            read,
            call.output_tokens or 0,
            call.version or "",
            call.model,
            call.prompt_hash,
            abs(start_us - self.last_us),
        )
        self.last_us, self.last_size = start_us, size
        self.lately.append((size, read))
        del self.lately[:-_CALLS_LATELY]
        self._place_prefix(call, seen)
        if call.conversation is not None:
            self._place_turn(call.conversation, seen, lifetime_us)
        if call.cache_write_tokens:
            if call.provider not in self.writers:
                self.writers = [*self.writers[-3:], call.provider]
        elif not read and call.provider in self.writers:
            # Asking for no caching is a fault whenever the feature as a whole is warm.
            seen.unwritten, seen.gap_us = True, seen.quiet_us
        if stranded and seen.prompt is None:
            # The same calls would have found the other version's prefix warm.
            seen.stranded, seen.gap_us = True, seen.quiet_us
        if 0 < self.together_until_us - start_us <= 2 * _TOGETHER_US:
            seen.concurrent |= abs(size - self.together_size) < size / 4
        if seen.gap_us > SHORTEST_LIFETIME_US:
            seen.gap_class = bisect_left(GAP_LIMITS_US, seen.gap_us)
        return seen

    def continues_a_call(self, seen: Observation) -> bool:
        """Whether it read all that a recent call sent, however much it added to that."""
        return any(
            abs(seen.read - size) <= ROUNDING_TOKENS and seen.read > read + ROUNDING_TOKENS
            for size, read in self.lately[:-1]
        )

    def note_miss(self, call: Call, size: int) -> None:
        self.together_size = size
        self.together_until_us = min(_ready_us(call), call.start_us + _TOGETHER_US)

    def note_arrival(self, call: Call, size: int) -> float:
        """How surely this call begins a new thread, from 0 to 1."""
        if call.conversation is None:
            begins = 1 / 3 if size <= self.last_size else 0.0  # A growing prompt is one thread.
        else:
            begins = float(call.conversation not in self.conversations)
        self.calls += 1
        self.threads += begins
        return begins

    def _place_prefix(self, call: Call, seen: Observation) -> None:
        start_us, model = seen.start_us, seen.model
        model_last_us = self.models.get(model, -_NEVER_US)
        put_lru_entry(self.models, model, start_us, _MAX_PREFIXES)
        key = f"{model}\n{seen.prompt or seen.version}"
        prefix = self.prefixes.pop(key, None)
        if prefix is None:
            seen.novel = seen.prompt is not None
            seen.gap_us = abs(start_us - model_last_us) if seen.novel else _NEVER_US
            put_lru_entry(
                self.prefixes, key, _PrefixState(start_us, _ready_us(call)), _MAX_PREFIXES
            )
            return
        self.prefixes[key] = prefix
        seen.gap_us = abs(start_us - prefix.last_us)
        prefix.last_us = start_us
        if seen.gap_us > SHORTEST_LIFETIME_US:
            prefix.ready_us = 0 if seen.read else _ready_us(call)
        elif 0 < prefix.ready_us - start_us < SHORTEST_LIFETIME_US:
            seen.concurrent = True

    def _place_turn(self, conversation: str, seen: Observation, lifetime_us: int) -> None:
        turns, start_us = self.conversations, seen.start_us
        before = turns.get(conversation)
        turn = _ConversationTurn(start_us, seen.size, seen.version, seen.model, seen.prompt)
        put_lru_entry(turns, conversation, turn, _MAX_CONVERSATIONS)
        if before is None or abs(start_us - before.start_us) > lifetime_us:
            seen.turn = FIRST_TURN
            stalest = next(iter(turns))
            if abs(start_us - turns[stalest].start_us) > HOUR_US:
                del turns[stalest]
            return
        seen.turn = LATER_TURN
        seen.previous_turn_us, seen.previous_turn_size = before.start_us, before.size
        seen.gap_us = max(seen.gap_us, abs(start_us - before.start_us))
        seen.rehashed = seen.prompt != before.prompt
        seen.moved = seen.model != before.model
        if seen.version != before.version:
            self.conversations_move = True
            seen.moved = seen.moved or seen.prompt is None or seen.rehashed


def _ready_us(call: Call) -> int:
    return call.start_us + _TOGETHER_US if call.duration_ms is None else call.end_us
