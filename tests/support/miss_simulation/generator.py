"""Generates the requests of a labelled case, and calls with usage from the simulated provider."""

import copy
import json
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Final

from cachewatch.call import SECOND_US, Call
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.usage import fill_usage
from cachewatch_app.demo.simulated_provider import SimulatedProvider
from tests.support.calls import NOON_US

MODEL_BY_REQUEST_FORMAT: Final = {
    "anthropic": "claude-sonnet-4-5",
    "chat": "gpt-4.1",
    "responses": "gpt-5.6",
}
WORDS: Final = [
    "".join(random.Random(seed).choices(string.ascii_lowercase, k=2 + seed % 8))
    for seed in range(2000)
]
_CACHE_CONTROL: Final = {"type": "ephemeral"}
_BURST_INTERVAL_US: Final = 30_000


def generate_text(character_count: int, rng: random.Random) -> str:
    """Return sentences of random words, about `character_count` characters in total."""
    words = rng.choices(WORDS, k=character_count // 7 + 1)
    return " ".join(word + "." * (index % 11 == 10) for index, word in enumerate(words))


@dataclass
class RequestDraft:
    """A provider-independent request, which `LabelledCase.edit_request` modifies."""

    rng: random.Random
    call_index: int
    progress_fraction: float  # `call_index` divided by the run's call count.
    time_us: int
    conversation_index: int
    model: str
    tools: list[dict[str, Any]]
    system: list[str]
    messages: list[list[str]]  # The text parts of each message. Roles alternate, user first.
    breakpoints: tuple[str, ...] = ("system", "last")
    ttl: str | None = None
    version: str | None = "v1"
    feature: str = "reply"
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.time_us / SECOND_US, UTC)

    def insert_system_text(self, text: str, offset_fraction: float) -> None:
        """Insert `text` into the first system block, at `offset_fraction` of its length."""
        offset = int(len(self.system[0]) * offset_fraction)
        self.system[0] = f"{self.system[0][:offset]} {text} {self.system[0][offset:]}".strip()


@dataclass(frozen=True)
class LabelledCase:
    name: str
    # The expected finding's `cause`, optionally with its `part` and `change`. Empty if healthy.
    label: tuple[str, ...]
    edit_request: Callable[[RequestDraft], object] = lambda draft: None
    turn_counts: tuple[int, ...] = (1, 6)  # Each run uses one of these, chosen at random.
    request_formats: tuple[str, ...] = tuple(MODEL_BY_REQUEST_FORMAT)
    conversation_interval_s: float = 25
    turn_interval_s: float = 40
    burst_size: int = 1
    miss_rate: float = 0
    start_us: int = NOON_US
    # Seeds the traffic, and defaults to `name`. Changing it changes the measured accuracy.
    seed_key: str | None = None


def generate_case_calls(
    case: LabelledCase, request_format: str, seed: int, service: str = "shop"
) -> list[Call]:
    rng = random.Random(f"{case.seed_key or case.name}/{request_format}/{seed}")
    provider = SimulatedProvider(miss_rate=case.miss_rate, seed=seed)
    has_conversation_ids = rng.random() < 0.5
    calls = []
    for draft in _generate_drafts(case, request_format, rng):
        case.edit_request(draft)
        body = build_request_body(draft, request_format)
        call = Call(
            id=f"{service}-{draft.call_index}",
            start_us=draft.time_us,
            service=service,
            feature=draft.feature,
            version=draft.version,
            conversation=f"c{draft.conversation_index}" if has_conversation_ids else None,
            provider="anthropic" if request_format == "anthropic" else "openai",
            model=draft.model,
            duration_ms=2500,
            ttft_ms=900,
        )
        fill_usage(call, provider.simulate_usage(body, draft.time_us, ttft_ms=900))
        fill_fingerprint(call, json.dumps(body, indent=rng.choice([None, 1])).encode())
        calls.append(call)
    return calls


def _generate_drafts(
    case: LabelledCase, request_format: str, rng: random.Random
) -> Iterator[RequestDraft]:
    """Yield the unedited requests of one run, in time order."""
    turn_count = rng.choice(case.turn_counts)
    system_prompt = generate_text(rng.randint(6000, 20_000), rng)
    tools = [_generate_tool(index, rng) for index in range(rng.randint(4, 9))]
    max_message_length = rng.randint(600, 1500)
    schedule: list[tuple[int, int, int]] = []
    start_us = case.start_us
    for conversation_index in range(48 if turn_count == 1 else 16):
        if conversation_index % case.burst_size:
            start_us += _BURST_INTERVAL_US
        else:
            start_us += _sample_interval_us(case.conversation_interval_s, rng)
        time_us = start_us
        for turn_index in range(turn_count):
            schedule.append((time_us, conversation_index, turn_index))
            time_us += _sample_interval_us(case.turn_interval_s, rng)
    histories: dict[int, list[str]] = {}
    for call_index, (time_us, conversation_index, turn_index) in enumerate(sorted(schedule)):
        history = histories.setdefault(conversation_index, [])
        history += [
            generate_text(rng.randint(max_message_length // 2, max_message_length), rng)
            for _ in range(2 if turn_index else 1)
        ]
        yield RequestDraft(
            rng=rng,
            call_index=call_index,
            progress_fraction=call_index / len(schedule),
            time_us=time_us,
            conversation_index=conversation_index,
            model=MODEL_BY_REQUEST_FORMAT[request_format],
            tools=copy.deepcopy(tools),
            system=[system_prompt],
            messages=[[text] for text in history],
        )


def _sample_interval_us(mean_interval_s: float, rng: random.Random) -> int:
    return round(mean_interval_s * rng.uniform(0.7, 1.3) * SECOND_US)


def _generate_tool(index: int, rng: random.Random) -> dict[str, Any]:
    properties = {name: {"type": "string"} for name in rng.sample(WORDS, 4)}
    return {
        "name": f"tool_{index}",
        "description": generate_text(rng.randint(100, 600), rng),
        "input_schema": {"type": "object", "properties": properties},
    }


def build_request_body(draft: RequestDraft, request_format: str) -> dict[str, Any]:
    text_type = "input_text" if request_format == "responses" else "text"
    system = [{"type": text_type, "text": text} for text in draft.system]
    messages: list[dict[str, Any]] = [
        {
            "role": "assistant" if index % 2 else "user",
            "content": [{"type": text_type, "text": text} for text in parts],
        }
        for index, parts in enumerate(draft.messages)
    ]
    block_by_location = {
        "system": system[-1],
        "document": messages[0]["content"][0],
        "last": messages[-1]["content"][-1],
    }
    breakpoint_blocks = [block_by_location[location] for location in draft.breakpoints]
    body = {"model": draft.model, **draft.settings}
    if request_format == "anthropic":
        for block in breakpoint_blocks:
            block["cache_control"] = _CACHE_CONTROL | ({"ttl": draft.ttl} if draft.ttl else {})
        return body | {"tools": draft.tools, "system": system, "messages": messages}
    functions = [
        {
            "name": tool["name"],
            "description": tool["description"],
            "parameters": tool["input_schema"],
        }
        for tool in draft.tools
    ]
    messages.insert(0, {"role": "system", "content": system})
    if request_format == "chat":
        tools = [{"type": "function", "function": function} for function in functions]
        return body | {"tools": tools, "messages": messages, "prompt_cache_retention": "in_memory"}
    for block in breakpoint_blocks[:1]:
        block["prompt_cache_breakpoint"] = {"mode": "explicit"}
    tools = [{"type": "function", **function} for function in functions]
    return body | {"tools": tools, "input": messages}
