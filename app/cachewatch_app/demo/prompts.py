"""The request bodies that the demo's features send."""

import random
from datetime import UTC, datetime
from functools import cache
from typing import Any, Final

from cachewatch.call import SECOND_US
from cachewatch_app.demo.request_rendering import CHARACTERS_PER_TOKEN, JsonObject
from cachewatch_app.demo.scenario import DemoDeploy, DemoFault, DemoFeature

TOOL_TOKENS: Final = 900
TONES: Final = ("brief", "brief and friendly", "friendly, and exact about prices")

_SENTENCE: Final = (
    "answer each question from the policy below and check every order before you promise a "
    "refund or ask the customer for details when something in their account looks unclear"
)


@cache
def _build_corpus() -> str:
    return " ".join(random.Random(0).choices(_SENTENCE.split(), k=80_000))


def generate_filler_text(token_count: int, rng: random.Random) -> str:
    """Return text of about `token_count` tokens. A cache depends only on length and equality."""
    character_count = token_count * CHARACTERS_PER_TOKEN
    start = rng.randrange(len(_build_corpus()) - character_count)
    return _build_corpus()[start : start + character_count]


class DemoRequestBuilder:
    """Builds the request bodies that one feature sends in each deploy."""

    def __init__(self, feature: DemoFeature, rng: random.Random) -> None:
        self._feature = feature
        self._rng = rng
        self._handbook = generate_filler_text(feature.system_tokens, rng)
        self._tools = [
            (name, generate_filler_text(TOOL_TOKENS, rng)) for name in feature.tool_names
        ]

    def build_request(
        self, deploy: DemoDeploy, start_us: int, history: list[JsonObject]
    ) -> JsonObject:
        feature, tools = self._feature, self._tools
        instructions = f"You handle {feature.name} for Acme. Be {TONES[deploy.prompt_revision]}."
        fault = deploy.fault if deploy.regressed_feature == feature.name else None
        if fault is DemoFault.TIMESTAMP_IN_PREFIX:
            now = datetime.fromtimestamp(start_us // SECOND_US, UTC)
            instructions = f"Current time: {now.isoformat()}\n{instructions}"
        elif fault is DemoFault.TOOLS_SHUFFLED:
            tools = self._rng.sample(tools, len(tools))
        builder_by_api = {
            "messages": self._build_messages_body,
            "chat": self._build_chat_body,
            "responses": self._build_responses_body,
        }
        return {"model": feature.model, **builder_by_api[feature.api](instructions, tools, history)}

    def _build_messages_body(
        self, instructions: str, tools: list[tuple[str, str]], history: list[JsonObject]
    ) -> JsonObject:
        body: dict[str, Any] = {
            "max_tokens": 1024,
            "tools": [
                {"name": name, "description": text, "input_schema": {"type": "object"}}
                for name, text in tools
            ],
            "system": [{"type": "text", "text": text} for text in (instructions, self._handbook)],
            "messages": history,
        }
        if ttl := self._feature.ttl:
            for block in (*body["tools"][-1:], body["system"][-1]):
                block["cache_control"] = {"type": "ephemeral", "ttl": ttl}
            if self._feature.turn_count_range[1] > 1:
                body["cache_control"] = {"type": "ephemeral"}
        return body

    def _build_chat_body(
        self, instructions: str, tools: list[tuple[str, str]], history: list[JsonObject]
    ) -> JsonObject:
        return {
            "tools": [
                {"type": "function", "function": {"name": name, "description": text}}
                for name, text in tools
            ],
            "prompt_cache_retention": "24h",
            "messages": [
                {"role": "system", "content": f"{instructions}\n{self._handbook}"},
                *history,
            ],
        }

    def _build_responses_body(
        self, instructions: str, tools: list[tuple[str, str]], history: list[JsonObject]
    ) -> JsonObject:
        cache_breakpoint = {"mode": "explicit", "ttl": self._feature.ttl}
        parts = [
            {"type": "input_text", "text": instructions},
            {
                "type": "input_text",
                "text": self._handbook,
                "prompt_cache_breakpoint": cache_breakpoint,
            },
        ]
        return {
            "tools": [
                {"type": "function", "name": name, "description": text} for name, text in tools
            ],
            "input": [{"role": "developer", "content": parts}, *history],
        }
