"""Decodes JSON embedded in span attributes, which attribute length limits often truncate."""

from typing import Any, Final

import msgspec

# A prompt above these limits would not fit in a context window of one million tokens.
_MAX_CONTAINERS: Final = 500_000
_MAX_COMMAS: Final = 1_000_000


def is_json_too_dense(text: str | bytes) -> bool:
    """Return whether `text` has so many values that decoding it could use excessive memory."""
    if len(text) <= _MAX_CONTAINERS:
        return False
    counts = map(text.count, "{[,") if isinstance(text, str) else map(text.count, b"{[,")
    brace_count, bracket_count, comma_count = counts
    return brace_count + bracket_count > _MAX_CONTAINERS or comma_count > _MAX_COMMAS


def parse_embedded_json(value: object) -> Any:
    """Decode `value` if it is a string, else return it. Invalid or too dense JSON gives `None`."""
    if not isinstance(value, str):
        return value
    try:
        return None if is_json_too_dense(value) else msgspec.json.decode(value)
    except ValueError, RecursionError:
        return None


def parse_embedded_object(value: object) -> dict[str, Any]:
    """Decode `value` as a JSON object. Return an empty dict if it is anything else."""
    decoded = parse_embedded_json(value)
    return decoded if isinstance(decoded, dict) else {}
