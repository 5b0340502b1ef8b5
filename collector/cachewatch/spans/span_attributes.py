"""The span attributes that cachewatch parses, and the keys that each library uses for them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, Protocol

from msgspec import Struct, ValidationError, convert

from cachewatch.call import TokenCount
from cachewatch.limits import MAX_LABEL_CHARS, MAX_TOKENS

type ParsedAttribute = tuple[str, Any]  # A field name of `SpanAttributes`, and its value.


class SpanAttributes(Struct, gc=False):
    validation_error: str | None = None  # Rejects the span only if the span is an LLM call.

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    cache_write_12h_tokens: int | None = None
    compaction_input_tokens: int = 0
    compaction_output_tokens: int = 0
    # Zeros are separate flags, so that a zero never overwrites a count under another key.
    is_input_zero: bool = False
    is_output_zero: bool = False
    is_cache_read_zero: bool = False
    has_input_details: bool = False
    raw_usage: object = None
    response: object = None
    provider_metadata: object = None

    span_kind: str | None = None
    operation: str | None = None
    request_type: str | None = None
    vercel_operation: str | None = None
    logfire_type: str | None = None
    is_from_response_cache: bool = False

    provider: str | None = None
    system: str | None = None
    server_address: str | None = None
    request_model: str | None = None
    response_model: str | None = None
    model_name: str | None = None
    parameters: object = None
    response_id: str | None = None
    service_tier: str | None = None
    is_streamed: bool = False
    has_finish_reason: bool = False
    error_type: str | None = None
    ttft_s: float | None = None
    ttft_ms: float | None = None
    stream_duration_s: float | None = None
    is_sampled: bool = False

    service: str | None = None
    version: str | None = None
    deployment: str | None = None
    environment: str | None = None
    conversation: str | None = None
    session: str | None = None
    feature: str | None = None
    prompt_name: str | None = None
    agent: str | None = None
    workflow: str | None = None
    function: str | None = None
    prompt_hash: str | None = None

    request: object = None
    instructions: object = None
    messages: object = None
    tools: object = None
    has_flat_messages: bool = False
    has_flat_tools: bool = False
    is_content_truncated: bool = False

    @property
    def explicit_feature(self) -> str | None:
        return self.feature or self.prompt_name or self.agent or self.workflow


class SpanDetails(Protocol):
    """The parts of a span that are expensive to decode and rarely needed."""

    def get_attributes(self, prefixes: tuple[str, ...]) -> Mapping[str, Any]: ...

    def get_events(self) -> Iterable[tuple[str, int]]:
        """Return the name and the timestamp in nanoseconds of each event."""
        ...


class FinishedSpan(Struct, gc=False):
    """A finished span from the SDK, OTLP protobuf or OTLP JSON."""

    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    start_ns: int
    end_ns: int
    has_failed: bool
    dropped_attribute_count: int
    trace_state: str
    attributes: SpanAttributes
    details: SpanDetails


def parse_attributes(attributes: Mapping[str, Any]) -> SpanAttributes:
    parsed_attributes = (
        parse_attribute(key, value)
        for key, value in attributes.items()
        if key in PARSER_BY_ATTRIBUTE
    )
    return SpanAttributes(**dict(filter(None, parsed_attributes)))


def parse_attribute(key: str, value: Any) -> ParsedAttribute | None:
    """Return the field of `SpanAttributes` that `key` sets and its value, or `None` to skip it.

    `key` must be in `PARSER_BY_ATTRIBUTE`.
    """
    if value is None or (type(value) is str and value in _EMPTY_VALUES):
        return None
    field, parse_value = PARSER_BY_ATTRIBUTE[key]
    try:
        return parse_value(field, value)
    except ValidationError:
        # The text is stored as a reason for dropped calls, so it must not change.
        return "validation_error", f"{key} must be a whole number from 0 to {MAX_TOKENS:,}"


_EMPTY_VALUES: Final = frozenset(["", "None", "null", "undefined", "__REDACTED__"])
_SCALAR_TYPES: Final = (str, int, float)
_ZERO_FLAG_BY_FIELD: Final = {
    "input_tokens": ("is_input_zero", True),
    "output_tokens": ("is_output_zero", True),
    "cache_read_tokens": ("is_cache_read_zero", True),
}


def _parse_count(field: str, value: Any) -> ParsedAttribute | None:
    if type(value) is not int or not 0 <= value <= MAX_TOKENS:
        value = convert(value, TokenCount, strict=False)
    return (field, value) if value else _ZERO_FLAG_BY_FIELD.get(field)


def _parse_text(field: str, value: Any) -> ParsedAttribute | None:
    if not isinstance(value, _SCALAR_TYPES):
        return None
    # One extra character, so that validation still rejects an overlong label.
    return field, str(value)[: MAX_LABEL_CHARS + 1]


def _parse_duration(field: str, value: Any) -> ParsedAttribute | None:
    return (field, value) if isinstance(value, int | float) and 0 < value < 1e9 else None


def _parse_boolean(field: str, value: Any) -> ParsedAttribute | None:
    return (field, True) if value in (True, "true", "True") else None


def _parse_presence(field: str, value: Any) -> ParsedAttribute | None:
    return (field, True) if value not in ([], (), "[]") else None


def _parse_content(field: str, value: Any) -> ParsedAttribute | None:
    return field, value


def _parse_sampling_probability(field: str, value: Any) -> ParsedAttribute | None:
    return (field, True) if isinstance(value, float) and 0 < value < 1 else None


def _parse_sampling_interval(field: str, value: Any) -> ParsedAttribute | None:
    return (field, True) if isinstance(value, int | float) and value > 1 else None


def _build_usage_keys(suffixes: str) -> str:
    return " ".join(f"gen_ai.usage.{suffix}" for suffix in suffixes.split()) + " "


type _AttributeParser = Callable[[str, Any], ParsedAttribute | None]
# By parser, then by field of `SpanAttributes`: the attribute keys, separated by spaces.
_KEYS_BY_PARSER: Final[dict[_AttributeParser, dict[str, str]]] = {
    _parse_count: {
        "input_tokens": _build_usage_keys("input_tokens prompt_tokens")
        + "llm.token_count.prompt llm.usage.prompt_tokens ai.usage.inputTokens "
        "ai.usage.promptTokens",
        "output_tokens": _build_usage_keys("output_tokens completion_tokens")
        + "llm.token_count.completion llm.usage.completion_tokens ai.usage.outputTokens "
        "ai.usage.completionTokens",
        "total_tokens": _build_usage_keys("total_tokens")
        + "llm.token_count.total llm.usage.total_tokens ai.usage.totalTokens",
        "cache_read_tokens": _build_usage_keys(
            "cache_read.input_tokens cache_read_input_tokens cache_read_tokens cached_tokens "
            "cached_input_tokens input_tokens.cached prompt_tokens_details.cached_tokens "
            "prompt_tokens_details.cache_read details.cache_read_tokens details.cached_tokens "
            "details.cache_read_input_tokens details.cached_content_tokens"
        )
        + "llm.token_count.prompt_details.cache_read ai.usage.cachedInputTokens "
        "ai.usage.inputTokenDetails.cacheReadTokens",
        "cache_write_tokens": _build_usage_keys(
            "cache_write.input_tokens cache_creation.input_tokens cache_creation_input_tokens "
            "cache_write_input_tokens cache_write_tokens cache_creation_tokens "
            "input_tokens.cache_write prompt_tokens_details.cache_write "
            "details.cache_write_tokens details.cache_creation_input_tokens"
        )
        + "llm.token_count.prompt_details.cache_write ai.usage.inputTokenDetails.cacheWriteTokens",
        "cache_write_1h_tokens": _build_usage_keys("details.ephemeral_1h_input_tokens")
        + "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
        "cache_write_12h_tokens": _build_usage_keys(
            "details.ttl_12h_tokens details.ephemeral_12h_input_tokens"
        ),
        "compaction_input_tokens": "anthropic.usage.compaction.input_tokens",
        "compaction_output_tokens": "anthropic.usage.compaction.output_tokens",
    },
    _parse_text: {
        "span_kind": "openinference.span.kind traceloop.span.kind langfuse.observation.type "
        "gen_ai.span.kind",
        "operation": "gen_ai.operation.name",
        "request_type": "llm.request.type litellm.call_type",
        "vercel_operation": "ai.operationId",
        "logfire_type": "logfire.span_type",
        "provider": "gen_ai.provider.name llm.provider",
        "system": "gen_ai.system llm.system llm.vendor ai.model.provider",
        "server_address": "server.address gen_ai.openai.api_base openai.api_base",
        "request_model": "gen_ai.request.model llm.request.model_name llm.request.model "
        "ai.model.id",
        "response_model": "gen_ai.response.model llm.response.model_name llm.response.model "
        "ai.response.model",
        "model_name": "llm.model_name",
        "response_id": "gen_ai.response.id ai.response.id",
        "service_tier": "anthropic.response.service_tier openai.response.service_tier "
        "gen_ai.openai.response.service_tier",
        "error_type": "error.type",
        "service": "service.name",
        "version": "service.version",
        "deployment": "vcs.ref.head.revision deployment.id",
        "environment": "deployment.environment.name deployment.environment",
        "conversation": "gen_ai.conversation.id",
        "session": "session.id langfuse.session.id ai.telemetry.metadata.sessionId "
        "traceloop.association.properties.session_id traceloop.association.properties.chat_id",
        "feature": "cachewatch.feature ai.telemetry.metadata.cachewatch.feature",
        "prompt_name": "gen_ai.prompt.name traceloop.prompt.key langfuse.observation.prompt.name",
        "agent": "gen_ai.agent.name agent_name agent.name ai.telemetry.functionId",
        "workflow": "gen_ai.workflow.name traceloop.workflow.name",
        "function": "code.function code.function.name",
        "prompt_hash": "cachewatch.prompt_hash",
    },
    _parse_duration: {
        "ttft_s": "gen_ai.response.time_to_first_chunk gen_ai.server.time_to_first_token "
        "gen_ai.client.operation.time_to_first_chunk",
        "ttft_ms": "ai.response.msToFirstChunk",
        "stream_duration_s": "duration",
    },
    _parse_boolean: {
        "is_streamed": "gen_ai.request.stream gen_ai.is_streaming llm.is_streaming "
        "litellm.request.streaming gen_ai.request.is_stream",
        "is_from_response_cache": "litellm.cache_hit",
        "is_content_truncated": "anthropic.content.truncated",
    },
    _parse_presence: {
        "has_finish_reason": "gen_ai.response.finish_reasons gen_ai.response.finish_reason "
        "gen_ai.completion.0.finish_reason llm.finish_reason anthropic.message.stop_reason "
        "ai.response.finishReason",
        "has_input_details": "ai.usage.inputTokenDetails.noCacheTokens",
        "has_flat_messages": "gen_ai.prompt.0.content llm.input_messages.0.message.role",
        "has_flat_tools": "llm.request.functions.0.name llm.tools.0.tool.json_schema",
    },
    _parse_content: {
        "raw_usage": "gen_ai.usage.raw metadata.usage_object",
        "response": "output.value response_data",
        "provider_metadata": "ai.response.providerMetadata",
        "parameters": "llm.invocation_parameters",
        "request": "input.value request_data",
        "instructions": "gen_ai.system_instructions",
        "messages": "gen_ai.input.messages ai.prompt.messages",
        "tools": "gen_ai.tool.definitions ai.prompt.tools",
    },
    _parse_sampling_probability: {
        "is_sampled": "sampling.probability sampler.param logfire.sample_rate"
    },
    _parse_sampling_interval: {"is_sampled": "SampleRate sampleRate"},
}
PARSER_BY_ATTRIBUTE: Final[frozendict[str, tuple[str, _AttributeParser]]] = frozendict(
    (key, (field, parse_value))
    for parse_value, keys_by_field in _KEYS_BY_PARSER.items()
    for field, keys in keys_by_field.items()
    for key in keys.split()
)
