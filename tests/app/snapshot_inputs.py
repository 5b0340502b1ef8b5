"""Inputs of the snapshot tests. They use no shared helper's defaults and no catalogue price."""

import json
from datetime import UTC, datetime, timedelta

# Far enough in the past that no output depends on today's date.
HISTORY_START = datetime(2024, 3, 4, 22, 30, tzinfo=UTC)
SETTINGS_TOML = """
[[prices]]
model = "acme-large"
input = 4.0
read = 0.5
write = 5.0
write_1h = 8.0
output = 16.0
"""
PREFIX_TOKENS = 6000
STATIC_PROMPT = "Answer the customer politely, and keep to the refund policy. " * 400


def encode_jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def make_request(system_text, question, *, has_breakpoint=True):
    system = {"type": "text", "text": system_text}
    if has_breakpoint:
        system["cache_control"] = {"type": "ephemeral"}
    return {
        "model": "acme-large",
        "system": [system],
        "messages": [{"role": "user", "content": question}],
    }


def make_usage(*, is_hit):
    return {
        "input_tokens": 20,
        "cache_read_input_tokens": PREFIX_TOKENS if is_hit else 0,
        "cache_creation_input_tokens": 0 if is_hit else PREFIX_TOKENS,
        "output_tokens": 9,
    }


def make_snapshot_line(feature, index, time, **fields):
    return {
        "id": f"{feature}-{index}",
        "time": time.isoformat(),
        "service": "shop",
        "feature": feature,
        "version": "v1",
        "environment": "production",
        "provider": "anthropic",
        "model": "acme-large",
    } | fields


def make_version_lines(start, interval, versions):
    """Yield one call for each entry of `versions`. In v2 the prompt starts with a timestamp."""
    for index, version in enumerate(versions):
        time = start + index * interval
        is_regressed = version == "v2"
        is_hit = not is_regressed and index > 0 and versions[index - 1] == version
        timestamp = (HISTORY_START + index * interval).isoformat()
        system_text = f"It is {timestamp}. {STATIC_PROMPT}" if is_regressed else STATIC_PROMPT
        request = make_request(system_text, f"Where is order {index}?")
        usage = make_usage(is_hit=is_hit)
        yield make_snapshot_line(
            "reply", index, time, version=version, usage=usage, request=request
        )


def make_ongoing_regression_lines():
    start = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=800)
    return make_version_lines(start, timedelta(seconds=10), ["v1"] * 60 + ["v2"] * 20)


def make_history_lines():
    minute = timedelta(minutes=1)
    yield from make_version_lines(HISTORY_START, minute, ["v1"] * 60 + ["v2"] * 25 + ["v3"] * 35)
    for index in range(50):  # Every entry expires before the next call.
        time = HISTORY_START + index * 12 * minute
        yield make_snapshot_line(
            "search",
            index,
            time,
            version="v1" if index < 30 else "v2",
            usage=make_usage(is_hit=False),
            prompt_hash="search-prompt",
            cachewatch_source="gateway",
            provider_miss_reason="expired",
        )
    for index in range(90):  # Version v2 has no cache token counts.
        is_reported = index < 60
        yield make_snapshot_line(
            "classify",
            index,
            HISTORY_START + index * minute,
            version="v1" if is_reported else "v2",
            usage=make_usage(is_hit=index > 0) if is_reported else None,
            prompt_hash="classify-prompt",
        )
    for index in range(3):  # No cache breakpoint, so no cache reads or writes.
        request = make_request(f"Summarize. {STATIC_PROMPT}", f"#{index}", has_breakpoint=False)
        usage = {"input_tokens": 6100, "cache_read_input_tokens": 0, "output_tokens": 70}
        time = HISTORY_START + index * minute
        yield make_snapshot_line(
            "summarize", index, time, version="v2", usage=usage, request=request
        )
    yield from make_export_lines()


def make_export_lines():
    """Yield one call with a value in every column, and one with only the required fields."""
    yield make_snapshot_line(
        "audit",
        0,
        HISTORY_START + timedelta(microseconds=1500),
        service="back-office",
        conversation="conversation-1",
        status="aborted",
        duration_ms=812.5,
        ttft_ms=240.25,
        usage={
            "uncached_tokens": 100,
            "cache_read_tokens": 2000,
            "cache_write_tokens": 700,
            "cache_write_1h_tokens": 300,
            "cache_write_12h_tokens": 200,
            "unreported_input_tokens": 40,
            "output_tokens": 50,
        },
        request=make_request("Audit the order.", "Order 7"),
        reported_cost_usd=0.25,
        price_variant="speed=fast",
        provider_miss_reason="system_changed",
        cachewatch_source="gateway",
        cachewatch_distance=1,
        cachewatch_flags=16,
        cachewatch_trace="0x1234abcd",
    )
    yield {
        "id": "minimal",
        "time": (HISTORY_START + timedelta(seconds=1)).isoformat(),
        "service": "back-office",
        "model": "model-without-a-price",
        "usage": {"unknown_count": 1},
    }
