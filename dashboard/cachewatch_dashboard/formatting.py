"""Formatting of the latencies, ratio differences and miss causes that only the pages show."""

from typing import Final

from cachewatch_analysis.formatting import UNKNOWN_VALUE_TEXT

_LABEL_BY_CAUSE: Final = {
    "below_minimum": "Prefix too short",
    "no_breakpoint": "No cache breakpoint",
    "settings_changed": "Settings changed",
    "prefix_changed": "Prefix differs between calls",
    "history_rewritten": "History rewritten",
    "breakpoint_misplaced": "Cache breakpoint misplaced",
    "concurrent": "Concurrent calls",
    "expired": "TTL expired",
    "downstream": "Provider or gateway miss",
    "first_use": "First use",
    "unknown": "Unknown cause",
}


def format_milliseconds(duration_ms: float | None) -> str:
    if duration_ms is None:
        return UNKNOWN_VALUE_TEXT
    return f"{duration_ms:,.0f} ms" if duration_ms < 1000 else f"{duration_ms / 1000:,.2f} s"


def format_percentage_points(ratio_difference: float | None) -> str:
    if ratio_difference is None:
        return UNKNOWN_VALUE_TEXT
    return f"{ratio_difference * 100:z.1f} points"


def get_cause_label(cause: str) -> str:
    return _LABEL_BY_CAUSE.get(cause, cause)
