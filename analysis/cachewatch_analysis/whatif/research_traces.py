"""The replay of research traces that list each request's block hashes (Mooncake or WEKA format)."""

import gzip
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Final

from msgspec import Meta, MsgspecError, Struct, field, json

from cachewatch.call import SECOND_US, BadRecordError
from cachewatch.limits import MAX_TOKENS
from cachewatch_analysis.whatif.prefix_cache import INFINITE_TTL_US, CacheLookup, PrefixCache

_MOONCAKE_BLOCK_TOKENS: Final = 512

type _TraceCount = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
type _TraceTime = Annotated[float, Meta(ge=0, le=1e15)]
# The model (None if all lines share one cache), the input tokens and the lookup of a request.
type _TraceRequest = tuple[str | None, int, CacheLookup]


class TraceTtlResult(Struct, frozen=True):
    ttl_s: int | None  # None if entries never expire.
    hit_tokens: int
    hit_ratio: float | None


class TraceReplayResult(Struct, frozen=True):
    request_count: int
    input_tokens: int
    ttl_results: list[TraceTtlResult]


class _WekaRequest(Struct):
    time_s: _TraceTime = field(name="t")
    type: str = ""
    model: str = ""
    input_tokens: _TraceCount = field(default=0, name="in")
    hash_runs: list[tuple[int, _TraceCount]] = []  # The first ID and the length of each run.
    hash_ids: list[int] = []


class _TraceLine(Struct):
    """One Mooncake request, or one WEKA conversation if `requests` is set."""

    time_ms: _TraceTime | None = field(default=None, name="timestamp")
    input_length: _TraceCount | None = None
    hash_ids: list[int] | None = None
    block_size: _TraceCount = _MOONCAKE_BLOCK_TOKENS
    requests: list[_WekaRequest] | None = None


def replay_trace(path: Path, ttls_s: Sequence[int | None]) -> TraceReplayResult:
    """Replay the trace at `path` once for each of `ttls_s`, where None means no expiry.

    Raise `BadRecordError`, with the path and the line number, if the file is unreadable or invalid.
    """

    def create_caches() -> list[PrefixCache]:
        return [PrefixCache(ttl_s * SECOND_US if ttl_s else INFINITE_TTL_US) for ttl_s in ttls_s]

    shared_caches = create_caches()
    request_count, total_tokens, hit_tokens = 0, 0, [0] * len(ttls_s)
    for line in _read_lines(path):
        caches_by_model: defaultdict[str, list[PrefixCache]] = defaultdict(create_caches)
        requests = _convert_weka_line(line) if line.requests else _convert_mooncake_line(line)
        for model, input_tokens, lookup in requests:
            request_count += 1
            total_tokens += input_tokens
            caches = shared_caches if model is None else caches_by_model[model]
            for index, cache in enumerate(caches):
                hit_tokens[index] += min(cache.process_lookup(lookup), input_tokens)
    return TraceReplayResult(
        request_count,
        total_tokens,
        [
            TraceTtlResult(ttl_s, tokens, tokens / total_tokens if total_tokens else None)
            for ttl_s, tokens in zip(ttls_s, hit_tokens, strict=True)
        ],
    )


def _read_lines(path: Path) -> Iterator[_TraceLine]:
    decoder, location = json.Decoder(_TraceLine), str(path)
    open_file = gzip.open if path.suffix == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            for line_number, text in enumerate(file, 1):
                location = f"{path}:{line_number}"
                if text.isspace():
                    continue
                line = decoder.decode(text)
                mooncake_fields = (line.time_ms, line.input_length, line.hash_ids)
                if line.requests is None and None in mooncake_fields:
                    raise BadRecordError(
                        f"{location}: a trace line needs either `timestamp`, `input_length` and "
                        "`hash_ids`, or `requests`. For a call log, use `cachewatch import`."
                    )
                yield line
    except OSError as error:
        raise BadRecordError(f"{location}: {error.strerror or error}") from None
    except (MsgspecError, UnicodeError, RecursionError, EOFError, zlib.error) as error:
        raise BadRecordError(f"{location}: {error}") from None


def _convert_mooncake_line(line: _TraceLine) -> Iterator[_TraceRequest]:
    if line.hash_ids is not None:
        start_us = round((line.time_ms or 0) * 1000)
        tokens = [line.block_size * (index + 1) for index in range(len(line.hash_ids))]
        yield None, line.input_length or 0, CacheLookup(start_us, start_us, line.hash_ids, tokens)


def _convert_weka_line(line: _TraceLine) -> Iterator[_TraceRequest]:
    """Merge IDs that always occur together into one block, which saves most of the run time."""
    requests = [request for request in line.requests or () if request.type != "subagent"]
    runs_by_request = [
        request.hash_runs or [(hash_id, 1) for hash_id in request.hash_ids] for request in requests
    ]
    boundaries = sorted(
        {*(first_id, first_id + length) for runs in runs_by_request for first_id, length in runs}
    )
    index_by_id = {hash_id: index for index, hash_id in enumerate(boundaries)}
    for request, runs in zip(requests, runs_by_request, strict=True):
        keys = [
            *range(index_by_id[first_id], index_by_id[first_id + length])
            for first_id, length in runs
        ]
        tokens = list(
            accumulate((boundaries[key + 1] - boundaries[key]) * line.block_size for key in keys)
        )
        start_us = round(request.time_s * SECOND_US)
        yield request.model, request.input_tokens, CacheLookup(start_us, start_us, keys, tokens)
