"""Maps provider aliases and API hosts to canonical provider names."""

import re
from functools import lru_cache
from typing import Final

from cachewatch.call import UNKNOWN

# Aliases are compared in lower case, without punctuation.
_ALIASES_BY_PROVIDER: Final = {
    "anthropic": "anthropic claude",
    "openai": "openai openaicodex textcompletionopenai",
    "azure": "azure azureopenai azureopenairesponses azureai azaiopenai azaiinference microsoft",
    "bedrock": "bedrock aws awsbedrock amazon amazonbedrock bedrockconverse bedrockanthropic "
    "anthropicbedrock",
    "gemini": "gemini google gcp gcpgemini gcpgenai googlegenai googlegenerativeai googlegla "
    "googleai googleaistudio",
    "vertex": "vertex vertexai vertexaibeta gcpvertexai googlevertex googlevertexai googlecloud "
    "vertexanthropic anthropicvertex",
    "openrouter": "openrouter",
    "deepseek": "deepseek",
    "xai": "xai grok",
    "mistral": "mistral mistralai",
    "groq": "groq",
    "llamacpp": "llamacpp llamaserver",
    "vllm": "vllm hostedvllm",
    "sglang": "sglang",
    "ollama": "ollama ollamachat",
    "together": "together togetherai",
    "fireworks": "fireworks fireworksai",
    "cerebras": "cerebras",
    "cohere": "cohere coherechat",
    "perplexity": "perplexity",
    "moonshotai": "moonshot moonshotai",
    "zai": "zai",
}
_PROVIDER_BY_ALIAS: Final = {
    alias: name for name, aliases in _ALIASES_BY_PROVIDER.items() for alias in aliases.split()
}

_HOST_PATTERN_BY_PROVIDER: Final = {
    "anthropic": r"anthropic\.com|claude\.googleapis\.com",
    "openai": r"openai\.com",
    "azure": r"(openai|cognitiveservices|ai)\.azure\.(com|us|cn)|azure-api\.net"
    r"|api\.cognitive\.microsoft\.com",
    "bedrock": r"bedrock[a-z-]*\.[a-z0-9.-]+\.(amazonaws\.com(\.cn)?|api\.aws)",
    "gemini": r"generativelanguage\.googleapis\.com",
    "vertex": r"([a-z0-9-]+-)?aiplatform(\.[a-z0-9.-]+)?\.googleapis\.com",
    "openrouter": r"openrouter\.ai",
    "deepseek": r"deepseek\.com",
    "xai": r"x\.ai",
    "mistral": r"mistral\.ai",
    "groq": r"groq\.com",
    "together": r"together\.(xyz|ai)",
    "fireworks": r"fireworks\.ai",
    "cerebras": r"cerebras\.ai",
    "cohere": r"cohere\.(ai|com)",
    "perplexity": r"perplexity\.ai",
    "moonshotai": r"moonshot\.(ai|cn)",
    "minimax": r"minimaxi?\.(com|io)",
    "novita": r"novita\.ai",
    "baseten": r"baseten\.co",
    "doubleword": r"doubleword\.ai",
    "zai": r"z\.ai",
    "zhipuai": r"bigmodel\.cn",
}
_MAX_HOST_CHARS: Final = 253


@lru_cache(maxsize=256)
def normalize_provider(name: str | None) -> str:
    """Return the canonical name of a provider, or `name` in lower case if it is unknown."""
    alias = (name or "").strip().lower()
    # Some libraries append the API, as in "anthropic.messages" and "google.vertex.chat".
    parts = alias.split(".", 2)
    for part_count in range(len(parts), 0, -1):
        if provider := _PROVIDER_BY_ALIAS.get(
            re.sub(r"[^a-z0-9]", "", "".join(parts[:part_count]))
        ):
            return provider
    return alias or UNKNOWN


@lru_cache(maxsize=256)
def get_provider_from_url(url_or_host: str) -> str | None:
    """Return the provider that owns the host, or None for a gateway or a self-hosted server."""
    authority = re.split(r"[/?#]", url_or_host.split("://", 1)[-1], maxsplit=1)[0]
    host = authority.rpartition("@")[2].partition(":")[0].lower().rstrip(".")
    if len(host) > _MAX_HOST_CHARS:
        return None
    for name, host_pattern in _HOST_PATTERN_BY_PROVIDER.items():
        if re.search(rf"(^|\.)({host_pattern})$", host):
            return name
    return None
