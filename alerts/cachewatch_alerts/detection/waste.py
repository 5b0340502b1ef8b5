"""Detection of caching that costs more than it saves or is never used, for `waste` alerts."""

from statistics import median
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from cachewatch.cache_rules import CacheRule
from cachewatch.call import DAY_US, MINUTE_US, BadRecordError, Call
from cachewatch.fingerprint import compare, decode_fingerprint
from cachewatch_alerts.detection.alert import Alert, WasteKind, create_alert
from cachewatch_alerts.detection.costs import LossTotals
from cachewatch_alerts.detection.lru import put_lru_entry
from cachewatch_alerts.detection.observations import SHORTEST_LIFETIME_US, Observation
lazy from cachewatch_analysis.prices import TokenRates

_LEAST_CALLS: Final = 40
_MANY_CALLS: Final = 150
_LEAST_SPAN_US: Final = 15 * MINUTE_US
_BOOKS_SPAN_US: Final = 4 * DAY_US
_LARGE_PREFIX_TOKENS: Final = 1024
_ALIKE_SIZES: Final = 0.85
_MAX_PROMPTS: Final = 16
_CURED_CALLS: Final = 20
_TELL_AGAIN_US: Final = 30 * DAY_US


class _CacheCostBalance(Struct, array_like=True, gc=False):
    """The cost of cache writes above the uncached price, against the savings of cache reads."""

    since_us: int
    tally: LossTotals = field(default_factory=LossTotals)  # Its dollars are the net loss.
    premium_usd: float = 0.0
    writes: int = 0

    def is_loss(self, now_us: int) -> bool:
        span_us = now_us - self.since_us
        if self.writes < _LEAST_CALLS:
            return False
        # A night can run at a loss that the day repays. Only a heavy one is told sooner.
        if span_us >= DAY_US and self.tally.usd > 0.15 * self.premium_usd:
            return True
        # Any write may yet be read while it lives.
        settled = span_us >= (
            SHORTEST_LIFETIME_US if self.writes >= _MANY_CALLS else _LEAST_SPAN_US
        )
        return settled and self.tally.usd > 0.6 * self.premium_usd


class _UncachedPrefix(Struct, array_like=True):
    """Calls with the same prompt hash, none of which had a cache read or a cache write."""

    since_us: int
    calls_before: int  # Of the whole feature.
    fingerprint: bytes | None
    shared_tokens: list[int] = field(default_factory=list)
    calls: int = 0
    warm_calls: int = 0
    prefix_tokens: int = 0  # Known once there are enough calls.


class WasteDetector(Struct, array_like=True):
    books: _CacheCostBalance | None = None
    uncached: dict[str, _UncachedPrefix] = field(default_factory=dict)
    alert: Alert | None = None
    prompt: str = ""  # The one that an open `never_cached` alert is about.
    prompt_is_cached: bool = False
    calls: int = 0
    tally: LossTotals = field(default_factory=LossTotals)
    feature_calls: int = 0
    calls_per_wasteful: float = 1.0  # A rare prompt must be away for longer to count as gone.
    cure: float = 0.0
    told_us: dict[str, int] = field(default_factory=dict)

    def note(
        self,
        call: Call,
        seen: Observation,
        rates: TokenRates | None,
        rule: CacheRule,
        lifetime_us: int,
    ) -> None:
        self.calls += 1
        if self.alert is not None:
            self._follow(call, seen, rates, lifetime_us)
        elif seen.read or call.cache_write_tokens:
            if self.uncached:
                self.uncached.pop(seen.prompt or "", None)
            if rates is not None and (self.books or rates.write_1h > rates.input):
                self._keep_books(call, seen, rates)
        elif seen.prompt and seen.size >= max(rule.minimum_tokens, _LARGE_PREFIX_TOKENS):
            self._note_uncached(call, seen, rates, rule, lifetime_us)

    def stay_silent(self, now_us: int) -> None:
        """A drop already says that the feature's cache does not work."""
        self.told_us = {"costs_more": now_us, "never_cached": now_us}

    @property
    def is_over(self) -> bool:
        return self.cure >= _CURED_CALLS

    def figures(self, alert: Alert, calls_a_day: float) -> Alert:
        lost_usd = self.tally.lost_usd
        per_day = None if lost_usd is None else lost_usd / self.feature_calls * calls_a_day
        return replace(
            alert,
            ratio_after=self.tally.ratio,
            affected_call_count=self.tally.calls,
            lost_usd=lost_usd,
            lost_usd_per_day=per_day,
        )

    def _keep_books(self, call: Call, seen: Observation, rates: TokenRates) -> None:
        books = self.books
        if books is None or abs(seen.start_us - books.since_us) > _BOOKS_SPAN_US:
            books = self.books = _CacheCostBalance(seen.start_us)
        tally = books.tally
        tally.calls += 1
        tally.priced_calls += 1
        tally.input_tokens += seen.size
        tally.read_tokens += seen.read
        saved_usd = seen.read * (rates.input - rates.read)
        if not call.cache_write_tokens:
            tally.usd -= saved_usd
            return
        loss_usd = rates.compute_input_cost_usd(call) - seen.size * rates.input
        tally.usd += loss_usd
        books.premium_usd += loss_usd + saved_usd
        books.writes += 1
        if tally.usd > 0 and rates.write_1h > rates.input and books.is_loss(seen.start_us):
            self._tell("costs_more", call, books.since_us, tally, tally.calls)

    def _note_uncached(
        self,
        call: Call,
        seen: Observation,
        rates: TokenRates | None,
        rule: CacheRule,
        lifetime_us: int,
    ) -> None:
        prompt = seen.prompt or ""
        calls = self.uncached.get(prompt)
        if calls is None:
            calls = _UncachedPrefix(seen.start_us, self.calls - 1, call.fingerprint)
        elif seen.gap_us <= lifetime_us and not seen.concurrent:
            calls.warm_calls += 1
            if len(calls.shared_tokens) < _LEAST_CALLS:
                calls.shared_tokens.append(_shared_tokens(calls.fingerprint, call, seen.size))
                calls.fingerprint = call.fingerprint
        put_lru_entry(self.uncached, prompt, calls, _MAX_PROMPTS)
        calls.calls += 1
        if len(calls.shared_tokens) < _LEAST_CALLS:
            return
        prefix = calls.prefix_tokens = _stable_prefix(calls)
        del self.uncached[prompt]
        if prefix < max(rule.minimum_tokens, _LARGE_PREFIX_TOKENS):
            return
        tally = LossTotals(calls.calls, calls.calls * seen.size)
        if rates is not None:
            tally.priced_calls = calls.calls
            tally.usd = prefix * _gain_usd(rates, calls.warm_calls, calls.calls - calls.warm_calls)
        if tally.usd > 0 or (rates is None and 2 * calls.warm_calls > calls.calls):
            self.prompt, self.uncached = prompt, {prompt: calls}
            self._tell("never_cached", call, calls.since_us, tally, self.calls - calls.calls_before)

    def _tell(
        self, waste: WasteKind, call: Call, began_us: int, tally: LossTotals, calls: int
    ) -> None:
        told_us = self.told_us.get(waste)
        if told_us is not None and call.start_us - told_us < _TELL_AGAIN_US:
            return
        self.told_us[waste] = call.start_us
        self.alert = create_alert(
            "waste", call, began_us=began_us, version=call.version, waste_kind=waste
        )
        self.tally, self.feature_calls, self.cure, self.books = tally, calls, 0, None
        self.calls_per_wasteful = calls / tally.calls

    def _follow(
        self, call: Call, seen: Observation, rates: TokenRates | None, lifetime_us: int
    ) -> None:
        assert self.alert is not None
        self.feature_calls += 1
        self.told_us[self.alert.waste_kind or ""] = seen.start_us
        usd = 0.0
        if self.alert.waste_kind == "costs_more":
            if rates is not None:
                usd = rates.compute_input_cost_usd(call) - seen.size * rates.input
            wasteful = usd > 0
        else:
            prefix = self.uncached[self.prompt].prefix_tokens
            wasteful = self._is_still_uncached(call, seen, prefix)
            if wasteful:
                self.calls_per_wasteful = self.feature_calls / (self.tally.calls + 1)
            if wasteful and rates is not None:
                warm = seen.gap_us <= lifetime_us
                usd = min(prefix, seen.size) * _gain_usd(rates, warm, not warm)
        self.cure = max(self.cure - 2, 0) if wasteful else self.cure + 1 / self.calls_per_wasteful
        if wasteful or (self.alert.waste_kind == "costs_more" and self.cure <= 3):
            self.tally.add(LossTotals(1, seen.size, seen.read, rates is not None, usd))

    def _is_still_uncached(self, call: Call, seen: Observation, prefix_tokens: int) -> bool:
        """A reworded prompt has another hash, and is no cure unless it is cached or far shorter."""
        if seen.prompt == self.prompt:
            self.prompt_is_cached = bool(seen.read)
            return not seen.read
        is_cached = seen.read or call.cache_write_tokens or self.prompt_is_cached
        return not is_cached and 2 * seen.size >= prefix_tokens


def _gain_usd(rates: TokenRates, reads: int, writes: int) -> float:
    return reads * (rates.input - rates.read) - writes * (rates.write - rates.input)


def _shared_tokens(earlier: bytes | None, call: Call, size: int) -> int:
    if earlier is None or call.fingerprint is None:
        return size
    try:
        return round(
            size
            * compare(
                decode_fingerprint(earlier), decode_fingerprint(call.fingerprint)
            ).shared_share
        )
    except BadRecordError, ValueError:  # Damaged, or made under another key.
        return 0


def _stable_prefix(calls: _UncachedPrefix) -> int:
    if calls.fingerprint is not None:
        return round(median(calls.shared_tokens))
    # A hash says that calls start alike, but not for how long. Sizes that barely vary do.
    smallest = min(calls.shared_tokens)
    return smallest if smallest >= _ALIKE_SIZES * median(calls.shared_tokens) else 0
