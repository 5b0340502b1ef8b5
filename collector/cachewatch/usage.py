"""Converts any provider's usage object to the disjoint token counts of a `Call`."""

from typing import Annotated, Any, Final

from msgspec import Meta, Struct, ValidationError, convert, field

from cachewatch.call import BadRecordError, Call, TokenCount
from cachewatch.token_counts import add_price_variant, is_cache_included, set_input_tokens

__all__ = ["add_price_variant", "fill_usage"]

CostAmount = Annotated[float, Meta(ge=0, le=1e18)]

_USD_PER_TICK: Final = 1e-10
_ENVELOPE_KEYS: Final = ("usage", "usageMetadata", "usage_metadata", "message", "response")


def fill_usage(call: Call, usage: object) -> None:
    """Set the token counts, cost and price variant of `call` from `usage`.

    `usage` is a usage object, whose field names identify its format, or the list of them from a
    stream. Raises BadRecordError if it is invalid.
    """
    if isinstance(usage, list):
        usage = _merge_stream_usage(usage)
    if usage is None:
        return
    if not isinstance(usage, dict):
        raise BadRecordError(f"usage must be an object, a list or null, not {type(usage).__name__}")
    for key, usage_type in _USAGE_TYPES:
        if usage.get(key) is not None:
            try:
                convert(usage, usage_type, strict=False).fill_call(call)
            except ValidationError as error:
                raise BadRecordError(f"usage has an invalid value: {error}") from None
            return
    if (inner_usage := _unwrap_usage(usage)) is not usage:
        fill_usage(call, inner_usage)


class _CacheWritesByTtl(Struct, gc=False):
    ephemeral_5m_input_tokens: TokenCount | None = None
    ephemeral_1h_input_tokens: TokenCount | None = None
    ephemeral_12h_input_tokens: TokenCount | None = None
    ttl_12h_tokens: TokenCount | None = None


class _InputTokenDetails(Struct, gc=False):
    cached_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    cache_write_tokens_details: _CacheWritesByTtl | None = None
    cache_creation_tokens: TokenCount | None = None  # LiteLLM
    cache_creation_token_details: _CacheWritesByTtl | None = None
    cache_creation_input_tokens: TokenCount | None = None  # DashScope
    audio_tokens: TokenCount | None = None


class _LangChainTokenDetails(_CacheWritesByTtl, gc=False):
    cache_read: TokenCount | None = None
    cache_creation: TokenCount | None = None


class _ItemisedCost(Struct, gc=False):
    total_cost: CostAmount | None = None


class _IterationUsage(Struct, gc=False):
    type: str | None = None
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    cache_creation: _CacheWritesByTtl | None = None


class _BilledUsage(_IterationUsage, gc=False):
    """The fields of Messages, Responses and Chat usage that gateways mix with each other."""

    total_tokens: TokenCount | None = None
    cached_tokens: TokenCount | None = None  # Together, Moonshot
    cost: CostAmount | _ItemisedCost | None = None
    cost_in_usd_ticks: CostAmount | None = None
    is_byok: bool | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None

    def fill_billing(self, call: Call) -> None:
        cost = self.cost
        if isinstance(cost, _ItemisedCost):
            cost = cost.total_cost
        elif self.cost_in_usd_ticks:
            cost = self.cost_in_usd_ticks * _USD_PER_TICK
        # With the user's own key (BYOK), OpenRouter reports only its fee.
        if cost is not None and not self.is_byok:
            call.reported_cost_usd = cost
        if self.service_tier or self.speed or self.inference_geo:
            add_price_variant(
                call,
                service_tier=self.service_tier,
                speed=self.speed,
                inference_geo=self.inference_geo,
            )

    def fill_inclusive_counts(
        self,
        call: Call,
        input_tokens: int | None,
        output_tokens: int | None,
        details: _InputTokenDetails,
        read_tokens: int | None,
        write_tokens: int | None,
    ) -> None:
        read_tokens = details.cached_tokens or _get_first_count(
            read_tokens, self.cache_read_input_tokens, self.cached_tokens, details.cached_tokens
        )
        write_tokens = (
            details.cache_write_tokens
            or details.cache_creation_tokens
            or details.cache_creation_input_tokens
            or self.cache_creation_input_tokens
            or write_tokens
        )
        includes_cached_tokens = True
        if input_tokens is not None:
            if (
                read_tokens
                and read_tokens == write_tokens
                and read_tokens <= input_tokens < read_tokens + write_tokens
            ):
                # OpenRouter reports a new Gemini cache entry as both a write and a read.
                write_tokens = 0
            includes_cached_tokens = is_cache_included(
                input_tokens, read_tokens, write_tokens, output_tokens, self.total_tokens
            )
            unlisted_tokens = (self.total_tokens or 0) - input_tokens - (output_tokens or 0)
            if unlisted_tokens > 0 and includes_cached_tokens and output_tokens is not None:
                if unlisted_tokens == details.audio_tokens:
                    input_tokens += unlisted_tokens  # Mistral excludes audio from the input count.
                else:
                    # xAI and Gemini exclude reasoning from the output count.
                    output_tokens += unlisted_tokens
        writes_by_ttl = (
            details.cache_write_tokens_details
            or details.cache_creation_token_details
            or self.cache_creation
            or _EMPTY_WRITES_BY_TTL
        )
        write_12h_tokens = writes_by_ttl.ephemeral_12h_input_tokens or writes_by_ttl.ttl_12h_tokens
        set_input_tokens(
            call,
            input_tokens,
            read_tokens,
            write_tokens,
            includes_cached_tokens,
            writes_by_ttl.ephemeral_1h_input_tokens,
            write_12h_tokens,
        )
        call.output_tokens = output_tokens


class _ChatUsage(_BilledUsage, gc=False):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _InputTokenDetails | None = None
    prompt_cache_hit_tokens: TokenCount | None = None  # DeepSeek
    num_cached_tokens: TokenCount | None = None  # Mistral

    def fill_call(self, call: Call) -> None:
        details = self.prompt_tokens_details or _EMPTY_INPUT_DETAILS
        read_tokens = self.prompt_cache_hit_tokens
        if read_tokens is None:
            read_tokens = self.num_cached_tokens
        self.fill_inclusive_counts(
            call, self.prompt_tokens, self.completion_tokens, details, read_tokens, None
        )
        self.fill_billing(call)


class _MessagesOrResponsesUsage(_BilledUsage, gc=False):
    iterations: list[_IterationUsage] | None = None
    input_tokens_details: _InputTokenDetails | None = None
    input_token_details: _LangChainTokenDetails | None = None
    cached_input_tokens: TokenCount | None = None  # Codex
    cache_read_tokens: TokenCount | None = None  # pydantic-ai
    cache_write_tokens: TokenCount | None = None

    def fill_call(self, call: Call) -> None:
        read_tokens = (
            self.cache_read_tokens if self.cached_input_tokens is None else self.cached_input_tokens
        )
        if self.iterations:
            self._fill_iteration_counts(call, self.iterations)
        elif self.input_token_details:
            self._fill_langchain_counts(call, self.input_token_details)
        elif self.input_tokens_details or read_tokens is not None or self.cached_tokens is not None:
            details = self.input_tokens_details or _EMPTY_INPUT_DETAILS
            self.fill_inclusive_counts(
                call,
                self.input_tokens,
                self.output_tokens,
                details,
                read_tokens,
                self.cache_write_tokens,
            )
        else:
            _fill_messages_counts(call, self)
        self.fill_billing(call)

    def _fill_iteration_counts(self, call: Call, iterations: list[_IterationUsage]) -> None:
        # The top-level counts exclude compaction. Advisors are billed as another model.
        billed_iterations = [
            iteration for iteration in iterations if iteration.type != "advisor_message"
        ] or [self]
        ttl_breakdowns = [
            iteration.cache_creation for iteration in billed_iterations if iteration.cache_creation
        ]
        ttl_breakdowns = ttl_breakdowns or [self.cache_creation or _EMPTY_WRITES_BY_TTL]
        set_input_tokens(
            call,
            _sum_reported_counts([iteration.input_tokens for iteration in billed_iterations]),
            _sum_reported_counts(
                [iteration.cache_read_input_tokens for iteration in billed_iterations]
            ),
            _sum_reported_counts(
                [iteration.cache_creation_input_tokens for iteration in billed_iterations]
            ),
            False,
            _sum_reported_counts(
                [writes_by_ttl.ephemeral_1h_input_tokens for writes_by_ttl in ttl_breakdowns]
            ),
        )
        call.output_tokens = _sum_reported_counts(
            [iteration.output_tokens for iteration in billed_iterations]
        )

    def _fill_langchain_counts(self, call: Call, details: _LangChainTokenDetails) -> None:
        write_tokens = details.cache_creation or _sum_cache_writes(details)
        set_input_tokens(
            call,
            self.input_tokens,
            details.cache_read,
            write_tokens,
            True,
            details.ephemeral_1h_input_tokens,
        )
        call.output_tokens = self.output_tokens


def _fill_messages_counts(call: Call, usage: _IterationUsage) -> None:
    write_tokens, write_1h_tokens = usage.cache_creation_input_tokens, None
    if writes_by_ttl := usage.cache_creation:
        write_tokens, write_1h_tokens = (
            write_tokens or _sum_cache_writes(writes_by_ttl),
            writes_by_ttl.ephemeral_1h_input_tokens,
        )
    set_input_tokens(
        call,
        usage.input_tokens,
        usage.cache_read_input_tokens,
        write_tokens,
        False,
        write_1h_tokens,
    )
    call.output_tokens = usage.output_tokens


class _ConverseCacheWrite(Struct, gc=False, rename="camel"):
    ttl: str | None = None
    input_tokens: TokenCount = 0


class _ConverseUsage(Struct, gc=False, rename="camel"):
    """Bedrock Converse, Nova's InvokeModel, and the metrics that end an InvokeModel stream."""

    input_tokens: TokenCount | None = None
    input_token_count: TokenCount | None = None
    output_tokens: TokenCount | None = None
    output_token_count: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_read_input_token_count: TokenCount | None = None
    cache_write_input_tokens: TokenCount | None = None
    cache_write_input_token_count: TokenCount | None = None
    cache_details: list[_ConverseCacheWrite] | None = None

    def fill_call(self, call: Call) -> None:
        cache_writes = self.cache_details
        set_input_tokens(
            call,
            _get_first_count(self.input_tokens, self.input_token_count),
            _get_first_count(self.cache_read_input_tokens, self.cache_read_input_token_count),
            self.cache_write_input_tokens or self.cache_write_input_token_count,
            False,
            sum(write.input_tokens for write in cache_writes if write.ttl == "1h")
            if cache_writes
            else None,
        )
        call.output_tokens = _get_first_count(self.output_tokens, self.output_token_count)


class _GeminiSdkUsage(Struct, gc=False):
    prompt_token_count: TokenCount = 0
    tool_use_prompt_token_count: TokenCount | None = None
    cached_content_token_count: TokenCount | None = None
    candidates_token_count: TokenCount | None = None
    thoughts_token_count: TokenCount | None = None
    service_tier: str | None = None
    traffic_type: str | int | None = None

    def fill_call(self, call: Call) -> None:
        input_tokens = self.prompt_token_count + (self.tool_use_prompt_token_count or 0)
        # Gemini omits zero counts, so a missing cache read count means a cache miss.
        set_input_tokens(call, input_tokens, self.cached_content_token_count or 0, 0, True)
        call.output_tokens = (self.candidates_token_count or 0) + (self.thoughts_token_count or 0)
        tier = self.service_tier or self.traffic_type
        if isinstance(tier, str):
            add_price_variant(call, service_tier=tier)


class _GeminiRestUsage(_GeminiSdkUsage, gc=False, rename="camel"):
    prompt_token_count: TokenCount = 0
    tool_use_prompt_token_count: TokenCount | None = None
    cached_content_token_count: TokenCount | None = None
    candidates_token_count: TokenCount | None = None
    thoughts_token_count: TokenCount | None = None
    service_tier: str | None = None
    traffic_type: str | int | None = None


class _InteractionsUsage(_GeminiSdkUsage, gc=False):
    prompt_token_count: TokenCount = field(default=0, name="total_input_tokens")
    tool_use_prompt_token_count: TokenCount | None = field(
        default=None, name="total_tool_use_tokens"
    )
    cached_content_token_count: TokenCount | None = field(default=None, name="total_cached_tokens")
    candidates_token_count: TokenCount | None = field(default=None, name="total_output_tokens")
    thoughts_token_count: TokenCount | None = field(default=None, name="total_thought_tokens")


class _LlamaCppTimings(Struct, gc=False):
    prompt_n: TokenCount
    cache_n: TokenCount | None = None
    predicted_n: TokenCount | None = None

    def fill_call(self, call: Call) -> None:
        set_input_tokens(call, self.prompt_n, self.cache_n, 0, False)
        call.output_tokens = self.predicted_n


_EMPTY_WRITES_BY_TTL: Final = _CacheWritesByTtl()
_EMPTY_INPUT_DETAILS: Final = _InputTokenDetails()

type _UsageType = type[
    _ChatUsage | _MessagesOrResponsesUsage | _ConverseUsage | _GeminiSdkUsage | _LlamaCppTimings
]
_USAGE_TYPES: Final[tuple[tuple[str, _UsageType], ...]] = (
    ("prompt_tokens", _ChatUsage),
    ("input_tokens", _MessagesOrResponsesUsage),
    ("inputTokens", _ConverseUsage),
    ("promptTokenCount", _GeminiRestUsage),
    ("prompt_token_count", _GeminiSdkUsage),
    ("total_input_tokens", _InteractionsUsage),
    ("inputTokenCount", _ConverseUsage),
    ("prompt_n", _LlamaCppTimings),
    ("output_tokens", _MessagesOrResponsesUsage),
    ("completion_tokens", _ChatUsage),
)
_INPUT_KEYS: Final = (
    *(key for key, _ in _USAGE_TYPES if key not in ("output_tokens", "completion_tokens")),
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


def _unwrap_usage(document: dict[str, Any]) -> dict[str, Any]:
    """Return the usage object in `document`, because users often log a whole response or event."""
    while inner := next(filter(None, map(document.get, _ENVELOPE_KEYS)), None):
        if not isinstance(inner, dict):
            break
        document = inner
    return document


def _merge_stream_usage(events: list[Any]) -> dict[str, Any]:
    """Return the last value of each count in `events`, because stream counts are cumulative."""
    merged_usage: dict[str, Any] = {}
    for event in events:
        if event is None:
            continue
        if not isinstance(event, dict):
            raise BadRecordError(
                f"each item of a usage list must be an object, not {type(event).__name__}"
            )
        usage = _unwrap_usage(event)
        # No call has an empty prompt, so an event's input counts are placeholders if all are 0.
        has_input = any(map(usage.get, _INPUT_KEYS))
        for key, value in usage.items():
            if value or (value is not None and (has_input or key not in merged_usage)):
                merged_usage[key] = value
    return merged_usage


def _get_first_count(*counts: int | None) -> int | None:
    """Return the first positive count, or else 0 if any count is reported, or else None."""
    fallback_count = None
    for count in counts:
        if count:
            return count
        if count is not None:
            fallback_count = 0
    return fallback_count


def _sum_reported_counts(counts: list[int | None]) -> int | None:
    reported_counts = [count for count in counts if count is not None]
    return sum(reported_counts) if reported_counts else None


def _sum_cache_writes(writes_by_ttl: _CacheWritesByTtl) -> int:
    return (writes_by_ttl.ephemeral_5m_input_tokens or 0) + (
        writes_by_ttl.ephemeral_1h_input_tokens or 0
    )
