"""Model-labelled cases: healthy traffic, and traffic with each miss cause and kind of change."""

import random
import string
import uuid
from functools import partial
from typing import Any, Final

from cachewatch.call import HOUR_US, SECOND_US
from tests.support.calls import NOON_US
from tests.support.miss_simulation.generator import WORDS, LabelledCase, RequestDraft, generate_text


def _format_timestamp(draft: RequestDraft) -> str:
    """Format the time of `draft` in a format that is constant within a run."""
    formats = ("%Y-%m-%dT%H:%M:%SZ", "%A, %B %-d, %Y at %-I:%M:%S %p", "%d/%m/%Y %H:%M:%S", "%s")
    return f"Now: {draft.time.strftime(formats[len(draft.system[0]) % len(formats)])}."


def _make_repeatable_rng(draft: RequestDraft, salt: int) -> random.Random:
    """Return a generator with the same sequence for every draft of a run with this `salt`."""
    return random.Random(len(draft.system[0]) * 100_003 + salt)


def _shuffle_schema_keys(draft: RequestDraft) -> None:
    for tool in draft.tools:
        items = list(tool["input_schema"]["properties"].items())
        tool["input_schema"]["properties"] = dict(draft.rng.sample(items, len(items)))


def _remove_old_output(draft: RequestDraft) -> None:
    for message in draft.messages[2:-4:2]:
        message[:] = ["[output removed]"]


def _shuffle_results(draft: RequestDraft) -> None:
    for message in draft.messages[2::2]:
        message[:] = [message[0][: len(message[0]) // 2], message[0][len(message[0]) // 2 :]]
        draft.rng.shuffle(message)


def _append_many_results(draft: RequestDraft) -> None:
    for message in draft.messages[2::2]:
        message += [f"result {index} of {message[0][:40]}" for index in range(25)]


def _randomize_effort(draft: RequestDraft) -> None:
    effort = draft.rng.choice(["low", "high"])
    if "claude" in draft.model:
        draft.settings = {"output_config": {"effort": effort}}
    else:
        draft.settings = {"reasoning_effort": effort}


def _edit_prompt_halfway(draft: RequestDraft) -> None:
    if draft.progress_fraction > 0.5:
        draft.insert_system_text("Be brief.", 0.1)


def _edit_prompt_per_version(draft: RequestDraft) -> None:
    version_number = int(draft.progress_fraction * 5)
    draft.version = f"v{version_number}"
    draft.insert_system_text(f"Wording {WORDS[version_number]}.", 0)


def _shorten_static_prefix(draft: RequestDraft) -> None:
    draft.tools, draft.system = [], [draft.system[0][:2000]]


def _shorten_ttl(draft: RequestDraft) -> None:
    _edit_prompt_halfway(draft)
    draft.ttl = None if draft.progress_fraction > 0.5 else "1h"


def _prepend_document(draft: RequestDraft) -> None:
    rng = _make_repeatable_rng(draft, draft.call_index // 8)
    draft.messages[0].insert(0, generate_text(rng.randint(6000, 30_000), rng))


def _prepend_document_with_breakpoint(draft: RequestDraft) -> None:
    _prepend_document(draft)
    draft.tools, draft.system, draft.breakpoints = [], [draft.system[0][:600]], ("document",)


def _add_tenant_name_and_examples(draft: RequestDraft) -> None:
    draft.messages[:0] = [[draft.system[0][:400]], [draft.system[0][400:800]]]
    draft.insert_system_text(f"For {WORDS[draft.conversation_index % 7]}.", 0)


def _alternate_tool_order(draft: RequestDraft) -> None:
    draft.version = None
    if draft.call_index % 2:
        draft.tools.reverse()


def _use_new_prompt_per_burst(draft: RequestDraft) -> None:
    burst_index = draft.call_index // 8
    draft.insert_system_text(WORDS[burst_index], 0)
    draft.feature = f"f{burst_index}"


def _set_fields(draft: RequestDraft, **fields: Any) -> None:
    vars(draft).update(fields)


_SYSTEM_CHANGED: Final = ("prefix_changed", "system")
_HISTORY_REWRITTEN: Final = ("history_rewritten", "messages")
_ANTHROPIC_ONLY: Final = ("anthropic",)
_MULTI_TURN: Final = (8,)
LABELLED_CASES: Final = (
    LabelledCase("healthy", ()),
    LabelledCase(
        "healthy, one-off long questions",
        (),
        lambda draft: draft.messages[0].append(generate_text(6000, draft.rng)),
        turn_counts=(1,),
    ),
    LabelledCase(
        "healthy, breakpoint only on the system prompt",
        (),
        partial(_set_fields, breakpoints=("system",)),
        request_formats=_ANTHROPIC_ONLY,
        seed_key="healthy, only the system marked",
    ),
    LabelledCase(
        "healthy, time in the newest message",
        (),
        lambda draft: draft.messages[-1].append(_format_timestamp(draft)),
        turn_counts=(1,),
    ),
    LabelledCase(
        "healthy, varying tail",
        (),
        lambda draft: draft.insert_system_text(_format_timestamp(draft), 1),
        turn_counts=(1,),
        request_formats=("chat",),
    ),
    LabelledCase(
        "healthy, two features",
        (),
        lambda draft: _set_fields(draft, feature=f"f{draft.conversation_index % 2}"),
    ),
    LabelledCase(
        "healthy, short rules before a document",
        (),
        _prepend_document_with_breakpoint,
        turn_counts=(1,),
    ),
    LabelledCase(
        "tenants with the same examples",
        (),
        _add_tenant_name_and_examples,
        turn_counts=(1,),
        conversation_interval_s=8,
    ),
    LabelledCase("edited once", (), _edit_prompt_halfway),
    LabelledCase(
        "edited in each version", (), _edit_prompt_per_version, seed_key="edited in each release"
    ),
    LabelledCase(
        "a prompt for each tenant",
        (),
        lambda draft: draft.insert_system_text(f"For {WORDS[draft.conversation_index % 7]}.", 0),
        conversation_interval_s=8,
    ),
    LabelledCase(
        "A/B test of two prompts",
        (),
        lambda draft: draft.insert_system_text("Be kind." * (draft.conversation_index % 2), 0.3),
        conversation_interval_s=15,
        seed_key="two prompts on trial",
    ),
    LabelledCase(
        "date rolls over",
        (),
        lambda draft: draft.insert_system_text(f"Today is {draft.time:%Y-%m-%d}.", 0),
        start_us=NOON_US + 12 * HOUR_US - 200 * SECOND_US,
    ),
    LabelledCase(
        "timestamp on top",
        (*_SYSTEM_CHANGED, "timestamp"),
        lambda draft: draft.insert_system_text(_format_timestamp(draft), 0),
    ),
    LabelledCase(
        "timestamp in the middle",
        (*_SYSTEM_CHANGED, "timestamp"),
        lambda draft: draft.insert_system_text(_format_timestamp(draft), 0.5),
    ),
    LabelledCase(
        "timestamp at the end",
        (*_SYSTEM_CHANGED, "timestamp"),
        lambda draft: draft.insert_system_text(_format_timestamp(draft), 1),
        turn_counts=_MULTI_TURN,
    ),
    LabelledCase(
        "timestamp in its own block",
        (*_SYSTEM_CHANGED, "timestamp"),
        lambda draft: draft.system.append(_format_timestamp(draft)),
        request_formats=_ANTHROPIC_ONLY,
    ),
    LabelledCase(
        "relative timestamp",
        (*_SYSTEM_CHANGED, "timestamp"),
        lambda draft: draft.insert_system_text(f"saved {draft.time.minute} min ago", 0),
        seed_key="saved minutes ago",
    ),
    LabelledCase(
        "request id",
        (*_SYSTEM_CHANGED, "id"),
        lambda draft: draft.insert_system_text(str(uuid.UUID(int=draft.rng.getrandbits(128))), 0),
    ),
    LabelledCase(
        "session id",
        (*_SYSTEM_CHANGED, "id"),
        lambda draft: draft.insert_system_text(
            f"sess_{_make_repeatable_rng(draft, draft.conversation_index).getrandbits(64):x}", 0
        ),
    ),
    LabelledCase(
        "short nonce",
        (*_SYSTEM_CHANGED, "text"),
        lambda draft: draft.insert_system_text(
            "".join(draft.rng.choices(string.ascii_lowercase, k=5)), 0
        ),
    ),
    LabelledCase(
        "retrieved text on top",
        (*_SYSTEM_CHANGED, "text"),
        lambda draft: draft.insert_system_text(
            generate_text(draft.rng.randint(500, 2000), draft.rng), 0
        ),
    ),
    LabelledCase(
        "whitespace",
        (*_SYSTEM_CHANGED, "whitespace"),
        lambda draft: draft.insert_system_text(" " * draft.rng.randrange(50) + "Hi.", 0.1),
    ),
    LabelledCase(
        "shuffled rules",
        (*_SYSTEM_CHANGED, "order"),
        lambda draft: draft.insert_system_text(
            "".join(f"\n- {word}" for word in draft.rng.sample(WORDS[:6], 6)) + "\n", 0.1
        ),
    ),
    LabelledCase(
        "tools by worker",
        ("prefix_changed", "tools", "order"),
        lambda draft: _make_repeatable_rng(draft, draft.call_index % 4).shuffle(draft.tools),
    ),
    LabelledCase(
        "two workers, no version", ("prefix_changed", "tools", "order"), _alternate_tool_order
    ),
    LabelledCase("schema keys", ("prefix_changed", "tools", "key_order"), _shuffle_schema_keys),
    LabelledCase(
        "time in a tool",
        ("prefix_changed", "tools", "timestamp"),
        lambda draft: draft.tools[1].update(description=_format_timestamp(draft)),
    ),
    LabelledCase(
        "time before a document",
        ("prefix_changed", "messages", "timestamp"),
        lambda draft: draft.messages[0].insert(
            0, _format_timestamp(draft) + generate_text(9000, _make_repeatable_rng(draft, 0))
        ),
        turn_counts=(1,),
    ),
    LabelledCase(
        "time in the first message",
        (*_HISTORY_REWRITTEN, "timestamp"),
        lambda draft: draft.messages[0].insert(0, _format_timestamp(draft)),
        turn_counts=_MULTI_TURN,
    ),
    LabelledCase(
        "sliding window",
        (*_HISTORY_REWRITTEN, "text"),
        lambda draft: _set_fields(draft, messages=draft.messages[-5:]),
        turn_counts=_MULTI_TURN,
    ),
    LabelledCase(
        "old output removed",
        (*_HISTORY_REWRITTEN, "text"),
        _remove_old_output,
        turn_counts=_MULTI_TURN,
        seed_key="old output cut",
    ),
    LabelledCase(
        "results reordered",
        (*_HISTORY_REWRITTEN, "order"),
        _shuffle_results,
        turn_counts=_MULTI_TURN,
    ),
    LabelledCase("short prefix", ("below_minimum",), _shorten_static_prefix, turn_counts=(1,)),
    LabelledCase(
        "higher minimum",
        ("below_minimum",),
        lambda draft: _set_fields(
            draft, model="claude-haiku-4-5", tools=[], system=[(draft.system[0] * 2)[:10_000]]
        ),
        turn_counts=(1,),
        request_formats=_ANTHROPIC_ONLY,
    ),
    LabelledCase(
        "no breakpoint",
        ("no_breakpoint",),
        partial(_set_fields, breakpoints=()),
        request_formats=_ANTHROPIC_ONLY,
        seed_key="no marker",
    ),
    LabelledCase(
        "explicit mode, no breakpoint",
        ("no_breakpoint",),
        partial(
            _set_fields, breakpoints=(), settings={"prompt_cache_options": {"mode": "explicit"}}
        ),
        request_formats=("responses",),
        seed_key="explicit mode, no marker",
    ),
    LabelledCase(
        "setting toggles", ("settings_changed",), _randomize_effort, turn_counts=_MULTI_TURN
    ),
    LabelledCase(
        "model toggles",
        ("settings_changed",),
        lambda draft: _set_fields(draft, model=draft.model + draft.rng.choice(["", "-20250929"])),
        turn_counts=_MULTI_TURN,
    ),
    LabelledCase(
        "breakpoint after the question",
        ("breakpoint_misplaced",),
        partial(_set_fields, breakpoints=("last",)),
        turn_counts=(1,),
        request_formats=_ANTHROPIC_ONLY,
        seed_key="marker after the question",
    ),
    LabelledCase(
        "document without a breakpoint",
        ("breakpoint_misplaced",),
        _prepend_document,
        turn_counts=(1,),
        request_formats=_ANTHROPIC_ONLY,
        seed_key="document left unmarked",
    ),
    LabelledCase(
        "beyond the look-back",
        ("breakpoint_misplaced",),
        _append_many_results,
        turn_counts=_MULTI_TURN,
        request_formats=_ANTHROPIC_ONLY,
    ),
    LabelledCase(
        "fan-out", ("concurrent",), _use_new_prompt_per_burst, turn_counts=(1,), burst_size=8
    ),
    LabelledCase(
        "fan-out after an idle period",
        ("concurrent",),
        turn_counts=(1,),
        conversation_interval_s=4000,
        burst_size=8,
        seed_key="fan-out after a lull",
    ),
    LabelledCase("rare calls", ("expired",), turn_counts=(1,), conversation_interval_s=3000),
    LabelledCase("slow replies", ("expired",), turn_counts=(4,), turn_interval_s=2900),
    LabelledCase(
        "TTL shortened",
        ("expired",),
        _shorten_ttl,
        turn_counts=(1,),
        request_formats=_ANTHROPIC_ONLY,
        conversation_interval_s=720,
        seed_key="lifetime shortened",
    ),
    LabelledCase(
        "random provider misses", ("downstream",), miss_rate=0.3, seed_key="routed elsewhere"
    ),
)
