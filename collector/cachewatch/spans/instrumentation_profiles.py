"""How each instrumentation library records calls, looked up by instrumentation scope name."""

import re
from functools import lru_cache
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from cachewatch.call import SourceLayer


class InstrumentationProfile(Struct, frozen=True, gc=False):
    name: str = "otlp"
    source_layer: int = SourceLayer.FRAMEWORK.value
    has_exclusive_input_count: bool = False  # The input count excludes cache reads and writes.
    has_implicit_zero_reads: bool = False  # It omits a cache read count of zero.
    has_estimated_stream_usage: bool = False  # It estimates tokens if a stream has no usage.
    has_finish_reasons: bool = False  # A stream with no finish reason was closed early.
    # With content capture on, a span without tools means a request without tools.
    has_tool_definitions: bool = False
    has_message_breakpoints: bool = False
    # Overrides the span's provider, which may be the model's vendor.
    fixed_provider: str | None = None
    # Used if the attribute limit dropped the span's provider.
    default_provider: str | None = None


_SDK_LAYER: Final = SourceLayer.SDK.value
_WRAPPER_LAYER: Final = SourceLayer.SDK_WRAPPER.value
_OTEL_PREFIX: Final = r"^opentelemetry\.instrumentation\."

# The first match applies. A scope with no match is assumed to follow the GenAI conventions.
_SCOPE_PROFILES: Final = (
    (
        r"^com\.anthropic\.sdk",
        InstrumentationProfile(source_layer=_SDK_LAYER, has_finish_reasons=True),
    ),
    (
        r"^litellm",
        InstrumentationProfile(
            has_implicit_zero_reads=True,
            has_estimated_stream_usage=True,
            has_message_breakpoints=True,
        ),
    ),
    (r"^ai$", InstrumentationProfile(has_message_breakpoints=True)),
    (r"^(pydantic-ai|gen_ai)$", InstrumentationProfile(has_implicit_zero_reads=True)),
    (_OTEL_PREFIX + r"genai\.langchain", InstrumentationProfile(has_implicit_zero_reads=True)),
    (r"langchain|llama.?index|litellm|agents|crewai|haystack|dspy", InstrumentationProfile()),
    (
        r"openinference.*google.genai",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, has_implicit_zero_reads=True),
    ),
    (
        r"openinference.*anthropic",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, default_provider="anthropic"),
    ),
    (
        r"openinference.*openai",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, default_provider="openai"),
    ),
    (
        r"openinference.*bedrock",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, fixed_provider="bedrock"),
    ),
    (
        r"instrumentation.vertex",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, fixed_provider="vertex"),
    ),
    (
        r"instrumentation.(genai\.)?(bedrock|botocore|aws-sdk)|^io\.opentelemetry\.aws-sdk",
        InstrumentationProfile(
            source_layer=_WRAPPER_LAYER, has_exclusive_input_count=True, fixed_provider="bedrock"
        ),
    ),
    (
        r"^openlit.*anthropic",
        InstrumentationProfile(
            source_layer=_WRAPPER_LAYER,
            has_exclusive_input_count=True,
            default_provider="anthropic",
        ),
    ),
    (
        r"^openlit.*openai",
        InstrumentationProfile(
            source_layer=_WRAPPER_LAYER, has_estimated_stream_usage=True, default_provider="openai"
        ),
    ),
    (
        r"^openlit",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, has_estimated_stream_usage=True),
    ),
    (
        _OTEL_PREFIX + r"(genai\.|google_genai)",
        InstrumentationProfile(
            source_layer=_WRAPPER_LAYER, has_implicit_zero_reads=True, has_finish_reasons=True
        ),
    ),
    (
        _OTEL_PREFIX + "google_generativeai",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, has_implicit_zero_reads=True),
    ),
    (
        r"instrumentation.anthropic",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, default_provider="anthropic"),
    ),
    (
        r"instrumentation.openai",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, default_provider="openai"),
    ),
    (
        r"^logfire\.anthropic",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, default_provider="anthropic"),
    ),
    (
        r"^logfire\.openai",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER, default_provider="openai"),
    ),
    (
        r"^opentelemetry\.(instrumentation|util\.genai)|openinference",
        InstrumentationProfile(source_layer=_WRAPPER_LAYER),
    ),
)
_TOOL_RECORDING_SCOPE_PATTERN: Final = re.compile(
    r"^(opentelemetry|logfire|litellm|pydantic-ai|(gen_)?ai$)|openinference"
)
_MAX_SCOPE_CHARS: Final = 200


def get_instrumentation_profile(scope_name: str, scope_version: str) -> InstrumentationProfile:
    return _resolve_profile(scope_name[:_MAX_SCOPE_CHARS], scope_version.startswith("0."))


@lru_cache(maxsize=256)
def _resolve_profile(scope_name: str, is_before_1_0: bool) -> InstrumentationProfile:
    profile = next(
        (candidate for pattern, candidate in _SCOPE_PROFILES if re.search(pattern, scope_name)),
        InstrumentationProfile(),
    )
    if is_before_1_0 and "google_generativeai" not in scope_name:  # Its scope version is constant.
        # A 0.x version may omit cache reads because it does not support them, not because they are
        # zero.
        profile = replace(profile, has_implicit_zero_reads=False)
    return replace(
        profile,
        name=scope_name or profile.name,
        has_tool_definitions=bool(_TOOL_RECORDING_SCOPE_PATTERN.search(scope_name)),
    )
