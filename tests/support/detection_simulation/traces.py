"""Loads real traces as calls, and injects a benign deploy or a regression into them."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from random import Random

from msgspec.structs import replace

from cachewatch.call import SECOND_US, Call
from tests.support.detection_simulation.services import EPOCH_US
from tests.support.detection_simulation.workloads import HOUR_S
from tests.support.file_imports import read_files

_TTL_S = 300
_MOONCAKE_BLOCK_TOKENS = 512
_LOG_FILE_BY_TRACE_NAME = {
    "pi 1": "pi_1.jsonl.gz",
    "pi 2": "pi_2.jsonl.gz",
    "Claude Code": "claude_code_transcripts.tar.gz",
    "Codex": "codex_rollouts.tar.gz",
}
TRACE_NAMES = (*_LOG_FILE_BY_TRACE_NAME, "Mooncake conversation", "Mooncake synthetic", "WEKA")


def load_trace(directory: Path, name: str, weka_conversation_count: int = 710) -> list[Call]:
    """Return the calls of the trace `name` as a single feature, sorted by end time."""
    if name in _LOG_FILE_BY_TRACE_NAME:
        calls_with_duplicates, _ = read_files(directory / _LOG_FILE_BY_TRACE_NAME[name])
        calls = {call.id: call for call in reversed(calls_with_duplicates)}.values()
    elif name == "WEKA":
        conversations = _read_jsonl(directory / "weka_claude_code_traces.jsonl.gz")
        calls = _generate_weka_calls(conversations[:weka_conversation_count])
    else:
        requests = _read_jsonl(directory / f"{name.lower().replace(' ', '_')}.jsonl.gz")
        calls = _generate_mooncake_calls(requests)
    calls = (replace(call, service="trace", feature="all") for call in calls)
    return sorted(calls, key=lambda call: call.end_us)


def remove_labels(calls: list[Call]) -> list[Call]:
    return [replace(call, conversation=None, version=None) for call in calls]


def inject_deploy(calls: list[Call], start_index: int) -> list[Call]:
    """Change the version from v1 to v2 at `start_index`, and make that call a cache miss."""
    versioned_calls = [
        replace(call, version="v1" if index < start_index else "v2")
        for index, call in enumerate(calls)
    ]
    versioned_calls[start_index] = _convert_to_miss(versioned_calls[start_index])
    return versioned_calls


def inject_regression(calls: list[Call], start_index: int) -> list[Call]:
    """Make every call from `start_index` onwards a cache miss."""
    return [*calls[:start_index], *map(_convert_to_miss, calls[start_index:])]


def _convert_to_miss(call: Call) -> Call:
    """Move the cache read tokens to cache writes, or to uncached if `call` reports no writes."""
    if not call.cache_read_tokens:
        return call
    field = "uncached_tokens" if call.cache_write_tokens is None else "cache_write_tokens"
    tokens = (getattr(call, field) or 0) + call.cache_read_tokens
    return replace(call, cache_read_tokens=0, **{field: tokens})


def _read_jsonl(gzip_path: Path) -> list[dict]:
    with gzip.open(gzip_path) as file:
        return [json.loads(line) for line in file]


def _simulate_block_cache_call(
    last_use_s_by_block: dict,
    block_ids,
    block_tokens: int,
    time_s: float,
    input_tokens: int,
    **fields,
) -> Call:
    """Return a call that reads its leading unexpired blocks, and refresh all of `block_ids`."""
    expired_indexes = (
        index
        for index, block_id in enumerate(block_ids)
        if time_s - last_use_s_by_block.get(block_id, -1e9) > _TTL_S
    )
    hit_block_count = next(expired_indexes, len(block_ids))
    last_use_s_by_block.update(dict.fromkeys(block_ids, time_s))
    read_tokens = min(hit_block_count * block_tokens, input_tokens)
    return Call(
        id="",
        start_us=EPOCH_US + round(time_s * SECOND_US),
        uncached_tokens=input_tokens - read_tokens,
        cache_read_tokens=read_tokens,
        **fields,
    )


def _generate_mooncake_calls(requests: list[dict]) -> Iterator[Call]:
    last_use_s_by_block = {}
    for request in requests:
        yield _simulate_block_cache_call(
            last_use_s_by_block,
            request["hash_ids"],
            _MOONCAKE_BLOCK_TOKENS,
            request["timestamp"] / 1000,
            request["input_length"],
            output_tokens=request["output_length"],
        )


def _generate_weka_calls(conversations: list[dict]) -> Iterator[Call]:
    """Start each conversation at a random time in four days: the trace has only relative times."""
    rng = Random(0)
    for conversation in conversations:
        start_s, cache_by_model = rng.uniform(0, 96 * HOUR_S), {}
        for request in conversation["requests"]:
            if "hash_runs" in request:
                block_ids = [
                    *range(first_id, first_id + length) for first_id, length in request["hash_runs"]
                ]
                yield _simulate_block_cache_call(
                    cache_by_model.setdefault(request["model"], {}),
                    block_ids,
                    conversation["block_size"],
                    start_s + request["t"],
                    request["in"],
                    conversation=conversation["id"],
                    model=request["model"],
                    output_tokens=request["out"],
                )
