"""URL query parameters. They hold all filter state, so that any filtered page can be linked."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Final
from urllib.parse import quote, urlencode

import streamlit as st

from cachewatch.call import MINUTE_US
from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis.filtering import CallFilter
from cachewatch_ingest.timestamps import parse_time_us

ALL_TIME: Final = "all"
_FILTER_PARAMS: Final = ("since", "until", *FILTER_LABELS)
# An unescaped "+" in a UTC offset is decoded as a space.
_UNESCAPED_OFFSET_PATTERN: Final = re.compile(r"(T[\d:.]+) (\d\d:?\d\d)$")
_RELATIVE_TIME_PATTERN: Final = re.compile(r"\d+[mhdw]")


def get_values(name: str) -> list[str]:
    return list(dict.fromkeys(value for value in st.query_params.get_all(name) if value))


def get_value(name: str) -> str | None:
    return next(iter(get_values(name)), None)


def set_values(name: str, values: Sequence[str]) -> None:
    if values:
        st.query_params[name] = list(values)
    elif name in st.query_params:
        del st.query_params[name]


def get_filter_params(**overrides: Sequence[str]) -> dict[str, list[str]]:
    """Return the parameters that persist across pages. An empty override removes its parameter."""
    params = {name: get_values(name) for name in _FILTER_PARAMS} | overrides
    return {name: list(values) for name, values in params.items() if values}


def build_page_url(path: str, **overrides: Sequence[str]) -> str:
    """Build a URL with the current filters. It is relative, to work under a proxy's sub-path."""
    query = urlencode(get_filter_params(**overrides), doseq=True, quote_via=quote)
    return f"./{path}?{query}".removesuffix("?")


def read_call_filter() -> tuple[CallFilter, list[str]]:
    """Return the URL's filter, and a warning for each invalid parameter that was ignored."""
    times_us: dict[str, int] = {}
    warnings = []
    for name in ("since", "until"):
        if (text := get_value(name)) and text != ALL_TIME:
            try:
                times_us[name] = _parse_time_param_us(text)
            except ValueError as error:
                warnings.append(f"The URL parameter “{name}” was ignored: {error}.")
    if len(times_us) == 2 and times_us["since"] >= times_us["until"]:
        warnings.append("The URL's time range was ignored: “since” is not before “until”.")
        times_us.clear()
    labels = {label: get_values(label) for label in FILTER_LABELS}
    call_filter = CallFilter(since_us=times_us.get("since"), until_us=times_us.get("until"))
    return call_filter.with_labels(**labels), warnings


def bind_widget(key: str, value: object, on_change: Callable[[Any], None]) -> dict[str, Any]:
    """Return the arguments of a widget that shows `value` and passes new values to `on_change`."""
    key = f"url-{key}"
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
    return {"key": key, "on_change": lambda: on_change(st.session_state[key])}


def _parse_time_param_us(text: str) -> int:
    time_us = parse_time_us(_UNESCAPED_OFFSET_PATTERN.sub(r"\1+\2", text))
    if not 0 <= time_us < 2**52:
        raise ValueError("the time is before 1970 or after 2111")
    # Round a relative time down to a minute, so that refreshes can reuse cached results.
    return time_us - time_us % MINUTE_US if _RELATIVE_TIME_PATTERN.fullmatch(text) else time_us
