"""The classifier's index of earlier calls. It is bounded, and depends only on those calls."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Final, Protocol, Self

from msgspec import Struct, field, msgpack
from xxhash import xxh3_64_intdigest

from cachewatch.call import DAY_US, HOUR_US
from cachewatch.fingerprint import Fingerprint, decode_fingerprint
from cachewatch_analysis.misses.prefix_churn import PrefixChurnTracker

_MAX_PROMPTS: Final = 6000
_MAX_PROMPT_BYTES: Final = 24_000_000
_MAX_COUNTED: Final = 12_000
_PROMPTS_PER_KEY: Final = 4
_HISTORY_US: Final = 13 * HOUR_US  # Just over the longest lifetime that is sold.
_STATIC_US: Final = 7 * DAY_US


class IndexedPrompt(Struct, array_like=True, dict=True, eq=False):
    """An earlier call with a fingerprint."""

    owner: int  # Its feature.
    start_us: int
    ready_us: int
    version: str | None
    conversation: str | None
    model: str
    static_key: int
    variant: int  # Of its static part, model and settings together.
    input_tokens: int | None
    cached_tokens: int  # Read or written.
    lifetime_s: int | None
    data: bytes
    system_first: bool
    warm_us: int = 0  # Since when its first `warm_bytes` have been in the cache.
    warm_bytes: int = 0
    is_continued: bool = False
    was_read: bool = False  # By this call, or by an earlier one of its variant.

    @cached_property
    def prompt(self) -> Fingerprint:
        return decode_fingerprint(self.data, is_system_first=self.system_first)


class PrefixUsage(Struct, array_like=True, gc=False):
    """The last use of a static prefix or of a conversation, as inferred from usage."""

    owner: int
    start_us: int
    born_us: int
    ready_us: int = 0
    model: str = ""
    static_key: int = 0
    version: str | None = None
    lifetime_s: int | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    read_tokens: int = 0
    same_reads: int = 0
    calls: int = 0
    has_written: bool = False
    read_alone: bool = False  # By a call that had no history to read.


class FeaturePromptState(Struct, array_like=True):
    start_us: int = 0
    static_key: int = 0
    version: str | None = None
    static_tokens: int = 0
    grows: bool = False  # Its conversations have been seen to read their own history.
    churn: PrefixChurnTracker = field(default_factory=PrefixChurnTracker)


class _PromptIndexSnapshot(Struct, array_like=True):
    calls: int
    prompts: list[IndexedPrompt]
    by_static: dict[int, list[int]]
    by_message: dict[int, list[int]]
    statics: dict[int, PrefixUsage]
    conversations: dict[int, PrefixUsage]
    features: dict[int, FeaturePromptState]
    lenient: dict[int, int]


class _FeatureEntry(Protocol):
    owner: int
    start_us: int


class PromptIndex:
    def __init__(self) -> None:
        self.call_count = 0
        self.prompts_by_static_key: dict[
            int, list[IndexedPrompt]
        ] = {}  # Each list has the latest first.
        self.by_message: dict[int, list[IndexedPrompt]] = {}
        self.statics: dict[int, PrefixUsage] = {}
        self.conversations: dict[int, PrefixUsage] = {}
        self.features: dict[int, FeaturePromptState] = {}
        self.lenient: dict[int, int] = {}  # Caches seen to do more than their rule allows.

    def to_bytes(self) -> bytes:
        numbers: dict[IndexedPrompt, int] = {}
        open_turns = {key: row for key in self.by_message if (row := self.open_turns(key))}
        by_static, by_message = (
            {key: [numbers.setdefault(s, len(numbers)) for s in row] for key, row in index.items()}
            for index in (self.prompts_by_static_key, open_turns)
        )
        rest = (self.statics, self.conversations, self.features, self.lenient)
        return msgpack.encode(
            _PromptIndexSnapshot(self.call_count, list(numbers), by_static, by_message, *rest)
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        saved, memory = msgpack.decode(data, type=_PromptIndexSnapshot), cls()
        memory.prompts_by_static_key, memory.by_message = (
            {key: [saved.prompts[number] for number in row] for key, row in index.items()}
            for index in (saved.by_static, saved.by_message)
        )
        memory.call_count, memory.statics, memory.lenient = (
            saved.calls,
            saved.statics,
            saved.lenient,
        )
        memory.conversations, memory.features = saved.conversations, saved.features
        return memory

    def open_turns(self, key: int) -> list[IndexedPrompt]:
        """The prompts filed under a message, but for those that a later turn has replaced."""
        row = self.by_message.get(key)
        return [sent for sent in row if not sent.is_continued] if row else []

    def file(
        self, sent: IndexedPrompt, static_keys: Iterable[int], message_keys: Iterable[int]
    ) -> None:
        for key in static_keys:
            self.prompts_by_static_key[key] = _prepend_prompt(
                sent, self.prompts_by_static_key.get(key, [])
            )
        for key in message_keys:
            self.by_message[key] = _prepend_prompt(sent, self.open_turns(key))

    def sweep(self, now_us: int) -> None:
        """Forgets what is too old or too much."""
        static_us, history_us = now_us - _STATIC_US, now_us - _HISTORY_US
        self.statics = _evict_entries(self.statics, static_us)
        self.conversations = _evict_entries(self.conversations, static_us)
        self.features = {k: f for k, f in self.features.items() if f.start_us >= static_us}
        live = {
            s: None
            for row in self.prompts_by_static_key.values()
            for s in row
            if s.start_us >= static_us
        }
        for row in self.by_message.values():
            for sent in row:
                if sent.start_us >= history_us and not sent.is_continued:
                    live[sent] = None
        mean_bytes = sum(len(sent.data) for sent in live) // (len(live) or 1)
        kept = set(
            _apply_feature_quotas(
                list(live), min(_MAX_PROMPTS, _MAX_PROMPT_BYTES // (mean_bytes + 1))
            )
        )
        self.prompts_by_static_key, self.by_message = (
            {key: left for key, row in index.items() if (left := [s for s in row if s in kept])}
            for index in (self.prompts_by_static_key, self.by_message)
        )


def hash_text(text: str, seed: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(), seed)


def _prepend_prompt(sent: IndexedPrompt, row: list[IndexedPrompt]) -> list[IndexedPrompt]:
    if not row:
        return [sent]
    return [sent, *[other for other in row if other.variant != sent.variant]][:_PROMPTS_PER_KEY]


def _evict_entries(entries: dict[int, PrefixUsage], oldest_us: int) -> dict[int, PrefixUsage]:
    recent = [entry for entry in entries.values() if entry.start_us >= oldest_us]
    if len(recent) == len(entries) <= _MAX_COUNTED:
        return entries
    kept = set(map(id, _apply_feature_quotas(recent, _MAX_COUNTED)))
    return {key: entry for key, entry in entries.items() if id(entry) in kept}


def _apply_feature_quotas[Entry: _FeatureEntry](entries: list[Entry], capacity: int) -> list[Entry]:
    """Drops the oldest entries of the busiest features, so that a quiet one keeps its history.

    Entries of one time stay or go together, since their order differs after a restart.
    """
    if len(entries) <= capacity:
        return entries
    sizes = sorted(Counter(entry.owner for entry in entries).values())
    share = 1
    for done, size in enumerate(sizes):
        share = max(capacity // (len(sizes) - done), 1)
        if size > share:
            break
        capacity -= size
    by_owner: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.start_us):
        by_owner[entry.owner].append(entry)
    return [
        entry
        for owned in by_owner.values()
        for entry in owned
        if len(owned) <= share or entry.start_us > owned[-share - 1].start_us
    ]
