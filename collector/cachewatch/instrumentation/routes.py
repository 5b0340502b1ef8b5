"""Recognises the URL paths of text generation APIs."""

import re
from functools import lru_cache
from typing import Final, NamedTuple

_MODEL_IN_BODY_PATH: Final = re.compile(
    r"/(v1/messages|completions|responses(/compact)?|interactions)/?$"
)
_AZURE_PATH: Final = re.compile(r"/openai/deployments/([^/]+)/")
_BEDROCK_PATH: Final = re.compile(
    r"/model/(.+)/(converse(-stream)?|invoke(-with-response-stream)?)$"
)
_GOOGLE_PATH: Final = re.compile(
    r"/([^/:]+):(generateContent|streamGenerateContent|rawPredict|streamRawPredict)$"
)
# These models and operations use the same paths as text generation.
_NON_GENERATION_MODEL: Final = re.compile(
    r"count-tokens|embed|rerank|titan-image|nova-canvas|nova-reel|stability\."
)


class ProviderRoute(NamedTuple):
    provider: str | None = None
    model: str | None = None


@lru_cache(maxsize=512)
def match_route(path: str) -> ProviderRoute | None:
    """Return the provider and model in the URL-decoded `path`, or None if it is not an LLM call."""
    if _MODEL_IN_BODY_PATH.search(path):
        deployment_match = _AZURE_PATH.search(path)
        return ProviderRoute("azure", deployment_match[1]) if deployment_match else ProviderRoute()
    if match := _BEDROCK_PATH.search(path):
        provider = "bedrock"
    elif match := _GOOGLE_PATH.search(path):
        provider = "vertex" if "/publishers/" in path or "/locations/" in path else "gemini"
    else:
        return None
    return None if _NON_GENERATION_MODEL.search(match[1]) else ProviderRoute(provider, match[1])
