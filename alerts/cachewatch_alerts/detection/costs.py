"""Token and extra cost totals, and the call rate that converts them to a cost per day."""

from typing import Final

from msgspec import Struct, field

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, Call
from cachewatch_alerts.detection.lru import put_lru_entry
lazy from cachewatch_analysis.prices import TokenRates

# A burst of a few seconds says little about a day, so it is spread over at least this long.
_SHORTEST_SPAN_US: Final = MINUTE_US
_HOURS_KEPT: Final = 72


class LossTotals(Struct, array_like=True, gc=False):
    calls: int = 0
    input_tokens: int = 0
    read_tokens: int = 0
    priced_calls: int = 0
    usd: float = 0.0

    def add(self, other: LossTotals) -> None:
        self.calls += other.calls
        self.input_tokens += other.input_tokens
        self.read_tokens += other.read_tokens
        self.priced_calls += other.priced_calls
        self.usd += other.usd

    @property
    def ratio(self) -> float | None:
        return self.read_tokens / self.input_tokens if self.input_tokens else None

    @property
    def lost_usd(self) -> float | None:
        return max(self.usd, 0.0) if self.priced_calls else None


def unread_cost_usd(call: Call, rates: TokenRates, tokens: float) -> float:
    """What the call paid for these tokens, above the price of reading them."""
    written = call.cache_write_tokens or 0
    if tokens <= 0 or not written:
        return tokens * (rates.input - rates.read)
    plain_usd = (call.uncached_tokens or 0) * rates.input
    read_usd = (call.cache_read_tokens or 0) * rates.read
    write_price = (rates.compute_input_cost_usd(call) - plain_usd - read_usd) / written
    rewritten = min(tokens, written)
    return rewritten * write_price + (tokens - rewritten) * rates.input - tokens * rates.read


def compute_calls_per_day(call_count: int, duration_us: int) -> float:
    return call_count * DAY_US / max(duration_us, _SHORTEST_SPAN_US)


class _HourBucket(Struct, array_like=True, gc=False):
    first_us: int
    calls: int = 0


class HourlyCallCounts(Struct, array_like=True):
    """A feature's call counts by hour. A call from a skewed clock affects only its own bucket."""

    hours: dict[int, _HourBucket] = field(default_factory=dict)
    last_us: int = 0
    last_but_one_us: int = 0

    def note(self, at_us: int) -> None:
        hour = self.hours.get(at_us // HOUR_US)
        if hour is None:
            hour = _HourBucket(at_us)
            put_lru_entry(self.hours, at_us // HOUR_US, hour, _HOURS_KEPT)
        elif at_us < hour.first_us:
            hour.first_us = at_us
        hour.calls += 1
        self.last_but_one_us, self.last_us = self.last_us or at_us, at_us

    @property
    def now_us(self) -> int:
        """A time that two calls in a row have reached."""
        return min(self.last_us, self.last_but_one_us)

    def calls_a_day(self) -> float:
        if abs(self.last_us - self.last_but_one_us) < HOUR_US:
            return self._calls_a_day(self.last_us)
        # Either of the last two calls may have a wrong clock, and so no traffic around it.
        return max(self._calls_a_day(self.last_us), self._calls_a_day(self.last_but_one_us))

    def _calls_a_day(self, now_us: int) -> float:
        past = [h for h in self.hours.values() if 0 <= now_us - h.first_us <= 7 * DAY_US]
        if not past:
            return 0.0
        day = [hour for hour in past if now_us - hour.first_us <= DAY_US]
        span_us = now_us - min(hour.first_us for hour in past)
        if span_us > DAY_US:
            # The hour that straddles the start of the day is left out, with its calls.
            span_us = max(now_us - min(hour.first_us for hour in day), DAY_US - HOUR_US)
        return compute_calls_per_day(sum(hour.calls for hour in day), span_us)
