"""Converts a `FinishedSpan` to a `Call`."""

import base64
import re
from contextlib import suppress
from typing import Any, Final

from cachewatch.call import UNKNOWN, UNTAGGED, BadRecordError, Call, CallFlag, CallStatus
from cachewatch.providers import get_provider_from_url, normalize_provider
from cachewatch.spans.classification import is_llm_call, parse_model_from_span_name
from cachewatch.spans.embedded_json import parse_embedded_object
from cachewatch.spans.instrumentation_profiles import InstrumentationProfile
from cachewatch.spans.prompt_reconstruction import fill_span_fingerprint
from cachewatch.spans.sampling import has_sampling_threshold
from cachewatch.spans.span_attributes import FinishedSpan, SpanAttributes
from cachewatch.spans.span_usage import fill_span_usage
from cachewatch.token_counts import add_price_variant

_LOW_63_BITS: Final = 2**63 - 1
_NO_RESPONSE: Final[frozendict[str, Any]] = frozendict()
_CANCELLATION_PATTERN: Final = re.compile(r"Cancel|Abort|GeneratorExit|KeyboardInterrupt")
_FIRST_CHUNK_EVENTS: Final = frozenset(
    ["First Token Stream Event", "gen_ai.content.completion.chunk", "llm.content.completion.chunk"]
)
_LIBRARY_GENERATED_ID_PREFIXES: Final = ("run-", "lc_run-", "aitxt-", "aiobj-")
_UUID_PATTERN: Final = re.compile(r"(chatcmpl-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SHORT_ID_PATTERN: Final = re.compile(r"chatcmpl-\d{1,3}")  # Ollama has only 1,000 distinct ids.
_LITELLM_ID_PREFIX: Final = "resp_bGl0ZWxsbTp"  # "litellm:" in base64


def parse_span(
    span: FinishedSpan, resource: SpanAttributes, profile: InstrumentationProfile
) -> Call | None:
    """Return the call that `span` records, or `None` if it is not an LLM call.

    Raises `BadRecordError` if the span has an invalid token count or no start time.
    """
    if not is_llm_call(span, profile):
        return None
    attributes = span.attributes
    if attributes.validation_error:
        raise BadRecordError(attributes.validation_error)
    response = parse_embedded_object(attributes.response) if attributes.response else _NO_RESPONSE
    call = Call(
        "",
        span.start_ns // 1000,
        source=profile.name,
        distance=profile.source_layer,
        trace_key=int.from_bytes(span.trace_id[-8:]) & _LOW_63_BITS or None,
        prompt_hash=attributes.prompt_hash,
    )
    if span.dropped_attribute_count:
        call.flags |= CallFlag.ATTRIBUTES_DROPPED
    if attributes.is_sampled or (span.trace_state and has_sampling_threshold(span.trace_state)):
        call.flags |= CallFlag.SAMPLED
    _fill_labels(call, attributes, resource)
    _fill_model(call, span, profile)
    response_id = attributes.response_id or response.get("id") or response.get("response_id")
    _fill_id(call, span, response_id)
    _fill_times(call, span, profile)
    usage = response.get("usage") or response.get("usage_metadata")
    fill_span_usage(call, attributes, profile, usage)
    if service_tier := attributes.service_tier or response.get("service_tier"):
        add_price_variant(call, service_tier=service_tier)
    if span.has_failed or attributes.error_type or not attributes.has_finish_reason:
        call.status = _infer_status(call, span, profile)
    is_complete_stream = (
        attributes.is_streamed and call.status == "ok" and not span.dropped_attribute_count
    )
    if is_complete_stream and call.input_tokens is None:
        call.flags |= CallFlag.STREAM_WITHOUT_USAGE
    if (
        attributes.messages
        or attributes.request
        or attributes.instructions
        or attributes.has_flat_messages
    ):
        fill_span_fingerprint(call, span, profile)
    return call


def _fill_id(call: Call, span: FinishedSpan, response_id: object) -> None:
    # Bedrock has no response id, and each library substitutes a different value.
    is_provider_id = call.provider != "bedrock"
    if (
        not response_id
        or not isinstance(response_id, str)
        or _SHORT_ID_PATTERN.fullmatch(response_id)
    ):
        response_id, is_provider_id = _build_local_id(span), False
    elif response_id.startswith(_LIBRARY_GENERATED_ID_PREFIXES):
        is_provider_id = False
    elif response_id.startswith(_LITELLM_ID_PREFIX):
        with suppress(ValueError):
            decoded_id = base64.b64decode(response_id.removeprefix("resp_")).decode()
            response_id = decoded_id.partition("response_id:")[2] or response_id
    elif "litellm" in call.source:
        is_provider_id = is_provider_id and not _UUID_PATTERN.fullmatch(response_id)
    call.id = response_id
    if not is_provider_id:
        call.flags |= CallFlag.LOCAL_ID


def _build_local_id(span: FinishedSpan) -> str:
    if any(span.span_id):
        return (span.trace_id + span.span_id).hex()
    return f"{span.trace_id.hex()}-{span.start_ns}-{span.end_ns}"


def _fill_labels(call: Call, attributes: SpanAttributes, resource: SpanAttributes) -> None:
    service = resource.service
    if not service or service.startswith("unknown_service"):
        service = attributes.service or UNKNOWN
    call.service = service
    call.version = (
        resource.version or attributes.version or resource.deployment or attributes.deployment
    )
    # OpenLIT writes "default" if the app sets no environment.
    span_environment = None if attributes.environment == "default" else attributes.environment
    call.environment = resource.environment or span_environment
    call.conversation = attributes.conversation or attributes.session
    feature = attributes.feature or resource.feature or attributes.explicit_feature
    if not feature and attributes.function:
        feature = attributes.function
        call.flags |= CallFlag.FEATURE_INFERRED
    call.feature = feature or UNTAGGED


def _fill_model(call: Call, span: FinishedSpan, profile: InstrumentationProfile) -> None:
    attributes = span.attributes
    # An SDK's instrumentation reports the SDK's vendor, whichever provider the base URL names.
    call.provider = (
        profile.fixed_provider
        or (attributes.server_address and get_provider_from_url(attributes.server_address))
        or normalize_provider(attributes.provider or attributes.system or profile.default_provider)
    )
    model = attributes.response_model or attributes.model_name or attributes.request_model
    if call.provider == "bedrock" and "." in (attributes.request_model or ""):
        # Only the request's model id has the region prefix, which determines the price.
        model = re.sub(r"^(bedrock/)?(converse/|invoke/)?", "", attributes.request_model or "")
    if not model:
        parameters = parse_embedded_object(attributes.parameters or attributes.request)
        model = parameters.get("model") or parse_model_from_span_name(span.name)
    if model and isinstance(model, str):
        call.model = model.removeprefix("models/")


def _fill_times(call: Call, span: FinishedSpan, profile: InstrumentationProfile) -> None:
    attributes = span.attributes
    if not span.start_ns:
        raise BadRecordError("the span has no start time")
    if attributes.stream_duration_s and attributes.logfire_type == "log":
        attributes.is_streamed = True
        call.start_us -= round(attributes.stream_duration_s * 1e6)
        call.duration_ms = attributes.stream_duration_s * 1e3
    elif span.end_ns >= span.start_ns:
        call.duration_ms = (span.end_ns // 1000 - call.start_us) / 1e3
    if attributes.ttft_s:
        # OpenLIT also sets a time to first token on calls that were not streamed.
        if attributes.is_streamed or not profile.name.startswith("openlit"):
            call.ttft_ms = attributes.ttft_s * 1e3
    elif attributes.ttft_ms:
        call.ttft_ms = float(attributes.ttft_ms)
    else:
        for name, time_ns in span.details.get_events():
            if name in _FIRST_CHUNK_EVENTS and span.start_ns <= time_ns <= span.end_ns:
                call.ttft_ms = (time_ns - span.start_ns) / 1e6
                break
    if call.ttft_ms is not None:
        attributes.is_streamed = True


def _infer_status(call: Call, span: FinishedSpan, profile: InstrumentationProfile) -> CallStatus:
    attributes = span.attributes
    if span.has_failed or attributes.error_type:
        return "aborted" if _CANCELLATION_PATTERN.search(attributes.error_type or "") else "error"
    if span.dropped_attribute_count:
        return "ok"
    if attributes.is_streamed and profile.has_finish_reasons:
        return "aborted"
    # A stream's first event reports the input tokens and one output token.
    has_only_first_event = call.input_tokens and call.output_tokens == 1
    return (
        "aborted"
        if has_only_first_event and (attributes.is_streamed or attributes.span_kind)
        else "ok"
    )
