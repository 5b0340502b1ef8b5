"""Parsing and formatting of timestamps and relative times."""

from contextlib import suppress
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewatch.call import DAY_US, HOUR_US, BadRecordError, get_now_us
from cachewatch_ingest.timestamps import TimestampParser, format_time, parse_time_us

NOON_ISO = "2026-12-14T12:00:00+00:00"


@pytest.mark.parametrize(
    "text",
    [
        *("2026-12-14T12:00:00Z", "2026-12-14t12:00:00z", " 2026-12-14 12:00 ", "20261214120000"),
        *("2026-12-14T13:00:00+01:00", "2026-12-14 07:00:00 -0500", "2026-12-14 12:00:00 UTC"),
        *("2026-12-14T12:00:00.000000001Z", "2026/12/14 12:00", "14.12.2026 12:00"),
        *("14/12/2026 12:00", "12/14/26 12:00 PM", "Mon, 14 Dec 2026 12:00:00 GMT"),
        *("Dec 14, 2026 4:00 AM PST", "Mon Dec 14 2026 13:00:00 GMT+0100 (Central European Time)"),
        *("1797249600", "1797249600.0", "1797249600000", "1797249600000000000"),
    ],
)
def test_supported_formats_parse_to_same_timestamp(text):
    assert format_time(parse_time_us(text)) == NOON_ISO


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("01/02/2026", "day/month or month/day"),
        ("12:00", "not a date and time"),
        ("December 2026", "not a date and time"),
        ("2026-13-01", "not a date and time"),
        ("2026-12-14 12:00 IST", "IST is unknown or ambiguous"),
        ("40", "since 1970"),
        ("1.79725E+12", "not a date and time"),
        ("", "not a date and time"),
    ],
)
def test_ambiguous_or_invalid_timestamp_is_rejected(text, expected_message):
    with pytest.raises(BadRecordError, match=expected_message):
        parse_time_us(text)


@pytest.mark.parametrize(("text", "age_us"), [("36h", 36 * HOUR_US), ("7 days ago", 7 * DAY_US)])
def test_relative_time_is_subtracted_from_now_except_in_logs(text, age_us):
    before_us = get_now_us()
    assert before_us <= parse_time_us(text) + age_us <= get_now_us()
    with pytest.raises(BadRecordError):
        # A log's timestamps must not depend on the import time.
        TimestampParser().parse_us(text)


def test_parser_applies_configured_zone_and_date_order():
    parser = TimestampParser(ZoneInfo("Europe/Paris"), "dmy")
    assert format_time(parser.parse_us("01/07/2026 12:00")) == "2026-07-01T10:00:00+00:00"
    assert format_time(parser.parse_us("2026/07/01 12:00")) == "2026-07-01T10:00:00+00:00"
    with pytest.raises(BadRecordError, match="not a day/month date"):
        parser.parse_us("12/14/2026")


@given(st.integers(0, 4_000_000_000_000_000))
def test_formatted_timestamp_round_trips(time_us):
    assert parse_time_us(format_time(time_us)) == time_us


@given(st.text("0123456789-/.:, +TZAPMUCe²٣", max_size=30))
def test_any_text_parses_or_raises_bad_record_error(text):
    with suppress(BadRecordError):
        assert isinstance(parse_time_us(text), int)
