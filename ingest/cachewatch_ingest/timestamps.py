"""Parses timestamps and relative times into microseconds since the epoch, and formats them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Final, Literal

lazy from dateutil import parser  # Slow to import, and not needed for ISO 8601.

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, SECOND_US, BadRecordError, get_now_us

DateOrder = Literal["dmy", "mdy"]

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)
_MAX_TIME_CHARS: Final = 64
# From 2001 to 2100. The range is narrow enough that a number's magnitude determines its unit.
_EPOCH_RANGE_S: Final = (1_000_000_000, 4_102_444_800)
_OFFSET_HOURS_BY_ZONE: Final = {
    "UTC": 0,
    "GMT": 0,
    "Z": 0,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "JST": 9,
    "EST": -5,
    "EDT": -4,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
_DURATION_US_BY_UNIT: Final = {
    alias: duration_us
    for aliases, duration_us in (
        ("s sec second", SECOND_US),
        ("m min minute", MINUTE_US),
        ("h hr hour", HOUR_US),
        ("d day", DAY_US),
        ("w week", 7 * DAY_US),
    )
    for alias in aliases.split()
}
_RELATIVE_TIME_PATTERN: Final = re.compile(
    r"(?:now ?)?-?(\d{1,6}(?:\.\d{1,6})?) ?([a-z]+?)s?(?: ago)?"
)
_NUMBER_PATTERN: Final = re.compile(r"\d{1,19}(?:[.,]\d{1,9})?", re.ASCII)
_COMPACT_DATE_PATTERN: Final = re.compile(r"20\d{6}(?:\d{6})?")
_SHORT_DATE_PATTERN: Final = re.compile(
    r"(?<![\d./:-])(\d\d?)([./-]) ?(\d\d?)\2 ?\d{2,4}(?![\d./-])"
)


def parse_time_us(text: str) -> int:
    """Parse user input: a timestamp, `now`, `today`, `yesterday`, or an age such as `36h` or `7d`.

    A timestamp without an offset is UTC. Raises `BadRecordError`, which is a `ValueError`.
    """
    normalized = text.strip().lower()
    now_us = get_now_us()
    today_us = now_us - now_us % DAY_US
    if keyword_us := {"now": now_us, "today": today_us, "yesterday": today_us - DAY_US}.get(
        normalized
    ):
        return keyword_us
    if (match := _RELATIVE_TIME_PATTERN.fullmatch(normalized)) and match[2] in _DURATION_US_BY_UNIT:
        return max(now_us - round(float(match[1]) * _DURATION_US_BY_UNIT[match[2]]), 0)
    return TimestampParser().parse_us(text)


def format_time(time_us: int) -> str:
    """Format `time_us` as ISO 8601 in UTC, such as `2026-12-07T09:00:00+00:00`."""
    return (_EPOCH + timedelta(microseconds=time_us)).isoformat()


class TimestampParser:
    """Parses the absolute timestamps of a log, and counts those that it assumes to be UTC."""

    def __init__(self, zone: tzinfo | None = None, date_order: DateOrder | None = None) -> None:
        self._zone = zone
        self._date_order = date_order
        self.assumed_utc_count = 0

    def parse_us(self, value: str | float) -> int:
        if not isinstance(value, str):
            return _convert_epoch_to_us(value)
        try:
            timestamp = datetime.fromisoformat(value)
        except ValueError:
            timestamp = None
        # Most timestamps are ISO 8601. The dash excludes epoch numbers, which can also parse as
        # that.
        if timestamp is None or value[4] != "-":
            value = value.strip()
            if _NUMBER_PATTERN.fullmatch(value) and not _COMPACT_DATE_PATTERN.fullmatch(value):
                return _convert_epoch_to_us(
                    int(value) if value.isdigit() else float(value.replace(",", "."))
                )
            timestamp = self._parse_free_form(value)
        if timestamp.tzinfo is None:
            self.assumed_utc_count += self._zone is None
            timestamp = timestamp.replace(tzinfo=self._zone or UTC)
        return (timestamp - _EPOCH) // _MICROSECOND

    def _parse_free_form(self, text: str) -> datetime:
        if len(text) > _MAX_TIME_CHARS:
            raise _make_timestamp_error(text)
        # dateutil interprets "GMT+1" as POSIX does, as west of Greenwich.
        normalized = re.sub(r"(?:UTC|GMT) ?(?=[+-]\d)|\(.*\)$", "", " ".join(text.split()))
        is_day_first = self._is_day_first(normalized)
        try:
            # If `text` omits a date component, two different defaults give different results.
            timestamp, alternative = (
                parser.parse(
                    normalized, default=default, dayfirst=is_day_first, tzinfos=_get_utc_offset_s
                )
                for default in map(datetime.fromisoformat, ("2000-01-01", "2004-03-02"))
            )
            if timestamp == alternative:
                timestamp.utcoffset()  # Raises `ValueError` for an offset of 24 hours or more.
                return timestamp
        except BadRecordError:
            raise
        except ValueError, ArithmeticError, TypeError, IndexError:
            pass
        raise _make_timestamp_error(text)

    def _is_day_first(self, text: str) -> bool:
        match = _SHORT_DATE_PATTERN.search(text)
        if match is None:
            return False
        first, second = int(match[1]), int(match[3])
        if self._date_order:
            is_day_first = self._date_order == "dmy"
        elif match[2] == "." or first == second or max(first, second) > 12:
            is_day_first = match[2] == "." or first > 12
        else:
            raise BadRecordError(
                f"the date {match[0]} could be day/month or month/day: write it as YYYY-MM-DD, "
                "or import with --date-order dmy or mdy"
            )
        if (second if is_day_first else first) > 12:
            order = "day/month" if is_day_first else "month/day"
            raise BadRecordError(f"the date {match[0]} is not a {order} date")
        return is_day_first


def _convert_epoch_to_us(number: float) -> int:
    min_s, max_s = _EPOCH_RANGE_S
    for units_per_second in (1, 1_000, 1_000_000, 1_000_000_000):
        if min_s * units_per_second <= number < max_s * units_per_second:
            if isinstance(number, int):
                return number * SECOND_US // units_per_second
            return round(number * (SECOND_US / units_per_second))
    raise BadRecordError(
        f"the time {str(number)[:24]} is not a count of seconds or milliseconds since 1970 "
        "that falls between 2001 and 2100"
    )


def _get_utc_offset_s(name: str | None, offset_s: int | None) -> int | None:
    if offset_s is not None or name is None:
        return offset_s
    if name not in _OFFSET_HOURS_BY_ZONE:
        raise BadRecordError(
            f"the time zone {name} is unknown or ambiguous: use a UTC offset such as +01:00"
        )
    return _OFFSET_HOURS_BY_ZONE[name] * 3600


def _make_timestamp_error(text: str) -> BadRecordError:
    # A misaligned CSV cell may contain a prompt, so quote only text that resembles a timestamp.
    quoted_text = (
        f"the time '{text}'" if re.fullmatch(r"[\d :./,+TZE-]{0,40}", text) else "the time"
    )
    return BadRecordError(f"{quoted_text} is not a date and time such as 2026-12-07T09:00:00Z")
