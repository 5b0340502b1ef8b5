"""Number and duration formatting, shared by the commands, the dashboard and notifications."""

from typing import Final

UNKNOWN_VALUE_TEXT: Final = "unknown"

_TIME_UNITS_S: Final = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def format_usd(usd: float | None) -> str:
    if usd is None:
        return UNKNOWN_VALUE_TEXT
    absolute_usd = abs(usd)
    if 0 < absolute_usd < 0.00005:
        return "about $0"
    digits = 0 if absolute_usd >= 100 else 4 if 0 < absolute_usd < 0.1 else 2
    return f"{'-' if usd < 0 else ''}${absolute_usd:,.{digits}f}"


def format_percent(ratio: float | None, digits: int = 1) -> str:
    return UNKNOWN_VALUE_TEXT if ratio is None else f"{ratio:.{digits}%}"


def format_count(number: int | None) -> str:
    return UNKNOWN_VALUE_TEXT if number is None else f"{number:,}"


def format_quantity(number: float, noun: str) -> str:
    """Join `number` and `noun`, with a regular plural, as in "1 call" and "1,200 calls"."""
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"


def format_duration(duration_s: float) -> str:
    """Round to the largest unit that fits twice or exactly once: "1 hour", "90 minutes"."""
    for unit, unit_s in _TIME_UNITS_S:
        if duration_s >= 2 * unit_s or duration_s == unit_s:
            return format_quantity(round(duration_s / unit_s), unit)
    return format_quantity(round(duration_s, 2), "second")


def format_ttl(ttl_s: int) -> str:
    """Use the providers' notation, which has no days: "5m", "24h". Scenario names depend on it."""
    return next(
        f"{ttl_s // unit_s}{unit[0]}" for unit, unit_s in _TIME_UNITS_S[1:] if not ttl_s % unit_s
    )
