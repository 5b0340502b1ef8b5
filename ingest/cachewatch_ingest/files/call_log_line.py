"""The schema of a call log line, shared by JSON and CSV, and its conversion to a `Call`."""

import re
from base64 import b64decode
from functools import lru_cache
from typing import Any, Final

from msgspec import Raw, Struct, ValidationError, convert

from cachewatch.call import (
    UNKNOWN,
    UNTAGGED,
    BadRecordError,
    Call,
    CallStatus,
    SourceLayer,
    TokenCount,
)
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.limits import MAX_LABEL_CHARS
from cachewatch.providers import normalize_provider
from cachewatch.spans.embedded_json import is_json_too_dense
from cachewatch.usage import add_price_variant, fill_usage
from cachewatch_ingest.files.parsed_batch import ParsedBatch
from cachewatch_ingest.files.record_splitting import STRING_DECODER, decode_record
from cachewatch_ingest.timestamps import TimestampParser

CALL_LOG_SOURCE: Final = "call-log"
NO_REQUEST: Final = Raw()

_TRACE_KEY_PATTERN: Final = re.compile(r"0x[0-7]?[0-9a-f]{1,15}")

_PATTERN_BY_STATUS: Final[dict[CallStatus, str]] = {
    "ok": r"ok|success(ful)?|succeeded|completed?|done|2\d\d",
    "aborted": r"aborted|cancell?ed|interrupted|incomplete|499",
    "error": r"error|errored|fail(ed|ure)?|timeout|[45]\d\d",
}
_MODEL_PATTERN_BY_PROVIDER: Final = {
    "bedrock": r"arn:aws|([a-z-]+\.)?(anthropic|amazon|meta|mistral|openai|deepseek)\.[a-z]",
    "vertex": r"claude.*@|(projects|publishers)/",
    "anthropic": r"claude",
    "openai": r"(ft:)?(gpt-(?!oss)|chatgpt|codex|o\d(-|$))",
    "gemini": r"(models/)?gemini",
    "deepseek": r"deepseek-(chat|reasoner|v\d)",
    "xai": r"grok",
    "mistral": r"(mis|mix|minis|codes|devs|magis|pix)tral",
}


class CallLogLine(Struct, gc=False, omit_defaults=True):
    time: str | int | float
    model: str
    usage: dict[str, Any] | list[Any] | None
    id: str | int | None = None
    service: str | None = None
    feature: str | None = None
    version: str | int | None = None
    environment: str | None = None
    conversation: str | int | None = None
    provider: str | None = None
    prompt_hash: str | None = None
    status: str | int | None = None
    duration_ms: float | None = None
    ttft_ms: float | None = None
    service_tier: str | None = None
    request: Raw = NO_REQUEST

    # `cachewatch export` adds the remaining fields, so that a round trip is lossless.
    fingerprint: str | None = None
    reported_cost_usd: float | None = None
    price_variant: str | None = None
    provider_miss_reason: str | None = None
    cachewatch_source: str | None = None
    cachewatch_distance: TokenCount | None = None
    cachewatch_flags: TokenCount | None = None
    cachewatch_trace: str | None = None


class CallLogUsage(Struct, gc=False, omit_defaults=True):
    """A usage object with the field names of `Call`, identified by the key `uncached_tokens`."""

    uncached_tokens: TokenCount | None
    cache_read_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    cache_write_1h_tokens: TokenCount | None = None
    cache_write_12h_tokens: TokenCount | None = None
    unreported_input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None


def add_call_from_line(
    line: CallLogLine, line_number: int, timestamp_parser: TimestampParser, batch: ParsedBatch
) -> Call:
    """Add the call in `line` to `batch` and return it. Its `id` is empty if `line` has none."""
    if not line.model:
        raise BadRecordError("model is empty")
    if len(line.model) > MAX_LABEL_CHARS or len(line.provider or "") > MAX_LABEL_CHARS:
        # The store validates every label, but `infer_provider` would cache these two first.
        raise BadRecordError(f"model or provider is longer than {MAX_LABEL_CHARS:,} characters")
    call = Call(
        id="" if line.id is None else str(line.id),
        start_us=timestamp_parser.parse_us(line.time),
        service=line.service or UNKNOWN,
        feature=line.feature or UNTAGGED,
        version=None if line.version is None else str(line.version) or None,
        environment=line.environment or None,
        conversation=None if line.conversation is None else str(line.conversation) or None,
        provider=infer_provider(line.provider, line.model),
        model=line.model,
        prompt_hash=line.prompt_hash or None,
        duration_ms=line.duration_ms,
        ttft_ms=line.ttft_ms,
        source=CALL_LOG_SOURCE,
    )
    if line.status is not None:
        call.status = _parse_status(str(line.status).strip())
    usage = line.usage
    if isinstance(usage, dict) and "uncached_tokens" in usage:
        _fill_canonical_usage(call, usage)
    else:
        fill_usage(call, usage)
        if call.output_tokens is None and usage and call.input_tokens is None:
            batch.notes["Calls whose usage has no known token counts, kept as unreported"] += 1
    if line.cachewatch_source:
        _fill_exported_fields(call, line, line.cachewatch_source)
    if line.service_tier:
        add_price_variant(call, service_tier=line.service_tier)
    if line.fingerprint or line.request is not NO_REQUEST:
        try:
            _fill_fingerprint(call, line)
        except BadRecordError as error:
            batch.add_error(line_number, f"{error}; the call was imported without a fingerprint")
    batch.calls.append(call)
    batch.line_numbers.append(line_number)
    return call


@lru_cache(maxsize=1024)
def infer_provider(declared_provider: str | None, model: str) -> str:
    """Normalise `declared_provider` or, if it is empty, infer the provider from `model`."""
    if declared_provider:
        return normalize_provider(declared_provider)
    for provider, pattern in _MODEL_PATTERN_BY_PROVIDER.items():
        if re.match(pattern, model, re.IGNORECASE):
            return provider
    return UNKNOWN


@lru_cache(maxsize=64)
def _parse_status(text: str) -> CallStatus:
    for status, pattern in _PATTERN_BY_STATUS.items():
        if re.fullmatch(pattern, text or "ok", re.IGNORECASE):
            return status
    raise BadRecordError("status must be ok, error, aborted or an HTTP status code")


def _fill_canonical_usage(call: Call, usage: dict[str, Any]) -> None:
    try:
        counts = convert(usage, CallLogUsage)
    except ValidationError as error:
        raise BadRecordError(f"a token count is invalid: {error}") from None
    call.output_tokens = counts.output_tokens
    if counts.cache_read_tokens is None and not counts.cache_write_tokens:
        unreported = counts.unreported_input_tokens
        call.unreported_input_tokens = counts.uncached_tokens if unreported is None else unreported
        return
    if counts.uncached_tokens is None:
        raise BadRecordError("the usage has cache token counts but no input token count")
    call.uncached_tokens = counts.uncached_tokens
    call.unreported_input_tokens = counts.unreported_input_tokens or None
    call.cache_read_tokens = counts.cache_read_tokens or 0
    call.cache_write_tokens = counts.cache_write_tokens or 0
    call.cache_write_1h_tokens = counts.cache_write_1h_tokens
    call.cache_write_12h_tokens = counts.cache_write_12h_tokens


def _fill_exported_fields(call: Call, line: CallLogLine, source: str) -> None:
    call.reported_cost_usd = line.reported_cost_usd
    call.price_variant = line.price_variant
    call.provider_miss_reason = line.provider_miss_reason
    call.source = source
    call.provider = line.provider or UNKNOWN
    distance = line.cachewatch_distance
    call.distance = SourceLayer.LOG.value if distance is None else distance
    call.flags = line.cachewatch_flags or 0
    if line.cachewatch_trace:
        if not _TRACE_KEY_PATTERN.fullmatch(line.cachewatch_trace):
            raise BadRecordError("cachewatch_trace is not a 63-bit hexadecimal number")
        call.trace_key = int(line.cachewatch_trace, 16)


def _fill_fingerprint(call: Call, line: CallLogLine) -> None:
    request = bytes(line.request)
    if is_json_too_dense(request):
        raise BadRecordError("request has too many JSON values")
    if request not in (b"", b"null"):
        try:
            fill_fingerprint(call, _unquote_request(request))
        except BadRecordError as error:
            raise BadRecordError(f"request cannot be parsed ({error})") from None
    elif line.fingerprint:
        try:
            call.fingerprint = b64decode(line.fingerprint, validate=True)
        except ValueError:
            raise BadRecordError(
                "fingerprint is not in the format that cachewatch exports"
            ) from None


def _unquote_request(request: bytes) -> bytes:
    """Decode `request` if it is a JSON string, which is how some loggers store the body."""
    return decode_record(STRING_DECODER, request).encode() if request.startswith(b'"') else request
