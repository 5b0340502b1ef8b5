"""Factories for calls and call log lines with default values."""

import json
from itertools import count

from cachewatch.call import SECOND_US, Call
from cachewatch_ingest.timestamps import format_time

NOON_US = 1_796_644_800_000_000  # 2026-12-07T12:00:00Z
_id_counter = count()
_SYSTEM_PROMPT = "Answer the customer politely, and keep to the refund policy. " * 400


def make_call(**fields):
    """Return a `Call` in which `fields` override the defaults.

    The default input is 1,000 uncached, 8,000 cache read and 1,000 cache write tokens, which cost
    $3, $0.30 and $3.75 per million.
    """
    defaults = {
        "id": f"call-{next(_id_counter)}",
        "start_us": NOON_US,
        "service": "shop",
        "feature": "reply",
        "provider": "anthropic",
        "model": "claude-sonnet-4-5",
        "uncached_tokens": 1000,
        "cache_read_tokens": 8000,
        "cache_write_tokens": 1000,
        "output_tokens": 50,
    }
    return Call(**defaults | fields)


def make_log_line(**fields):
    """Return the default call of `make_call` as a call log line, overridden by `fields`."""
    usage = {
        "input_tokens": 1000,
        "cache_read_input_tokens": 8000,
        "cache_creation_input_tokens": 1000,
        "output_tokens": 50,
    }
    defaults = {
        "id": f"line-{next(_id_counter)}",
        "time": "2026-12-07T12:00:00Z",
        "service": "shop",
        "feature": "reply",
        "provider": "anthropic",
        "model": "claude-sonnet-4-5",
        "usage": usage,
    }
    return defaults | fields


def make_regression_log(end_us, **labels):
    """Return a JSON Lines call log with a regression, whose last call is 10 s before `end_us`.

    It has 60 healthy calls on v1, then 20 on v2, whose system prompt starts with a timestamp.
    """
    lines = []
    for index in range(80):
        timestamp = format_time(end_us - (80 - index) * 10 * SECOND_US)
        is_regressed = index >= 60
        read_tokens = 0 if is_regressed or index == 0 else 6000
        usage = {"input_tokens": 20, "output_tokens": 9, "cache_read_input_tokens": read_tokens}
        system_prompt = f"It is {timestamp}. {_SYSTEM_PROMPT}" if is_regressed else _SYSTEM_PROMPT
        request = {
            "system": [
                {"type": "text", "text": system_prompt, "cache_control": {"type": "ephemeral"}}
            ],
            "messages": [{"role": "user", "content": f"Where is order {index}?"}],
        }
        line = make_log_line(
            time=timestamp,
            version="v2" if is_regressed else "v1",
            usage=usage | {"cache_creation_input_tokens": 6000 - read_tokens},
            request=request,
            **labels,
        )
        lines.append(json.dumps(line))
    return "\n".join(lines)
