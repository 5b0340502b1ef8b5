"""Building, keying and comparing prompt fingerprints, and the cache rules."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewatch.cache_rules import CacheRules, RuleOverride
from cachewatch.call import BadRecordError, Call
from cachewatch.fingerprint import (
    BlockKind,
    KeyedHasher,
    UnobservedParts,
    compare,
    decode_fingerprint,
    fill_fingerprint,
    fingerprint_of,
    split_request,
)
from cachewatch.fingerprint.generational_cache import GenerationalCache
from tests.support.miss_simulation.generator import generate_text

LONG_TEXT = generate_text(12_000, random.Random(1))
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "number"}}}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("find", "pay", "mail")]


def make_body(system=LONG_TEXT, messages=("hello",), **fields):
    roles = ("user", "assistant")
    turns = [{"role": roles[index % 2], "content": text} for index, text in enumerate(messages)]
    return {"model": "m", "tools": TOOLS, "system": system, "messages": turns} | fields


def make_fingerprinted_call(request, hasher=None, **fields):
    call = Call("id", 0, **fields)
    fill_fingerprint(call, request)
    if hasher:
        hasher.apply_key(call)
    return call


@pytest.fixture(params=["plain", "keyed"])
def compare_bodies(request):
    hasher = KeyedHasher(b"secret") if request.param == "keyed" else None
    return lambda *bodies: compare(
        *(
            decode_fingerprint(make_fingerprinted_call(request_body, hasher).fingerprint)
            for request_body in bodies
        )
    )


BODY_BY_SHAPE = {
    "anthropic": {
        "tools": [{"name": "find", **BREAKPOINT}],
        "system": "rules",
        "messages": [{"role": "user", "content": "hi"}],
    },
    "chat": {
        "tools": [{"type": "function", "function": {"name": "find"}}],
        "messages": [{"role": "developer", "content": "rules"}, {"role": "user", "content": "hi"}],
    },
    "responses": {
        "tools": [{"type": "function", "name": "find"}],
        "instructions": "rules",
        "input": "hi",
    },
    "converse": {
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "find"}}, {"cachePoint": {"type": "default"}}]
        },
        "system": [{"text": "rules"}],
        "messages": [{"role": "user", "content": [{"text": "hi"}]}],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [{"name": "find"}]}],
        "systemInstruction": {"parts": [{"text": "rules"}]},
        "contents": [{"role": "user", "parts": [{"text": "hi"}]}],
    },
}


@pytest.mark.parametrize("shape", BODY_BY_SHAPE)
def test_blocks_are_ordered_tools_system_messages_for_every_api(shape):
    prompt = fingerprint_of(BODY_BY_SHAPE[shape])
    assert [block.label for block in prompt.blocks] == [
        "tool find",
        "system block 1",
        "message 1 (user)",
    ]
    assert [block.text for block in split_request(BODY_BY_SHAPE[shape]).blocks][1:] == [
        "rules",
        "hi",
    ]
    assert prompt.breakpoint_ttls_s == ({0: 0} if shape in ("anthropic", "converse") else {})


def test_compare_ignores_json_formatting_and_breakpoints(compare_bodies):
    string_body = make_body(LONG_TEXT + "é", ["one", "two", "three"])
    list_body = make_body(
        [{"text": LONG_TEXT + "é", "type": "text", "citations": None, **BREAKPOINT}],
        [[{"type": "text", "text": "one", **BREAKPOINT}], "two", "three"],
    )
    formatted_body = json.dumps(list_body, indent=2, ensure_ascii=True).encode()
    result = compare_bodies(string_body, formatted_body)
    assert (result.difference, result.settings, result.shared_share) == (None, (), 1)
    assert (
        make_fingerprinted_call(string_body).prompt_hash
        == make_fingerprinted_call(formatted_body).prompt_hash
    )


@pytest.mark.parametrize("offset", [0, 5000, len(LONG_TEXT)])
@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("2027-01-02T09:59:59.123+00:00", "2027-01-02T10:00:07.004+00:00", "timestamp"),
        ("Monday, January 3, 2027 9:05 AM", "Tuesday, February 14, 2027 10:05 PM", "timestamp"),
        ("Sat Jan  2 16:33:32 UTC 2027", "Sun Jan 10 01:00:02 UTC 2027", "timestamp"),
        ("1798908672.5", "1798908699.25", "timestamp"),
        ("saved 2 min ago", "saved 13 min ago", "timestamp"),
        ("3f2504e0-4f89-11d3-9a0c-0305e82c3301", "abcdefab-4f89-41d3-ba0c-ffe5e82c33ff", "id"),
        ("req_Zk3PqLmnAbCd", "req_9aaaQQrsTuvw", "id"),
        ("a b\n", "a  b\r\n", "whitespace"),
        ('{"a": 1, "b": {"c": 2, "d": 3}}', '{"b": {"d": 3, "c": 2}, "a": 1}', "key_order"),
        ("Use: red, green, blue.", "Use: blue, red, green.", "order"),
        ("qzx", "wvuu", "text"),
        ("limit 20", "limit 25", "text"),
    ],
)
def test_compare_classifies_and_locates_change(compare_bodies, offset, old, new, change):
    difference = compare_bodies(
        *(make_body(f"{LONG_TEXT[:offset]} {text} {LONG_TEXT[offset:]}") for text in (old, new))
    ).difference
    assert (difference.where, difference.label, difference.change) == (
        "system",
        "system block 1",
        change,
    )
    start, end = difference.characters
    assert start <= offset + len(old) and offset <= end <= start + max(64, offset // 4)


def test_compare_detects_moved_changed_removed_and_added_tools(compare_bodies):
    reordered_schema = {
        "properties": dict(reversed(SCHEMA["properties"].items())),
        "type": "object",
    }
    for tools, expected in [
        (TOOLS[::-1], ("tool mail", "order", "moved")),
        (
            [TOOLS[0], TOOLS[1] | {"input_schema": reordered_schema}, TOOLS[2]],
            ("tool pay", "key_order", "changed"),
        ),
        (TOOLS[:2], ("tool mail", "text", "removed")),
        ([{"name": "new"}, *TOOLS], ("tool new", "text", "added")),
    ]:
        difference = compare_bodies(make_body(), make_body(tools=tools)).difference
        assert (difference.label, difference.change, difference.edit) == expected


def test_changed_setting_invalidates_only_its_part_and_later_parts(compare_bodies):
    messages = [LONG_TEXT]
    result = compare_bodies(
        make_body(messages=messages), make_body(messages=messages, tool_choice={"type": "any"})
    )
    assert result.settings == ("tool_choice",)
    assert result.shared_share == pytest.approx(0.5, abs=0.02)
    assert compare_bodies(make_body(), make_body(model="other")).shared_share == 0


def test_image_has_nominal_size_and_content_digest(compare_bodies):
    def make_image_body(data):
        return make_body(messages=[[{"type": "image", "source": {"type": "base64", "data": data}}]])

    block = fingerprint_of(make_image_body("A" * 2_000_000)).blocks[-1]
    assert block.kind is BlockKind.MEDIA and block.size_bytes < 5000
    assert (
        compare_bodies(make_image_body("AAAA"), make_image_body("AAAB")).difference.where
        == "messages"
    )


def test_fingerprint_records_breakpoints_and_unobserved_history():
    cache_control = {"type": "ephemeral", "ttl": "1h"}
    assert fingerprint_of(make_body(cache_control=cache_control)).breakpoint_ttls_s == {4: 3600}
    assert fingerprint_of({"input": "x", "previous_response_id": "r"}).has_unobserved(
        UnobservedParts.HISTORY
    )
    assert fingerprint_of({"contents": [], "cachedContent": "c"}).has_unobserved(
        UnobservedParts.HISTORY
    )
    assert not fingerprint_of({"input": "x", "previous_response_id": None}).unobserved_parts


def test_apply_key_replaces_every_digest_exactly_once():
    request = make_body(messages=[LONG_TEXT[:3000], "two", "three"])
    unkeyed_call, keyed_call, other_key_call = (
        make_fingerprinted_call(request, hasher)
        for hasher in (None, KeyedHasher(b"a"), KeyedHasher(b"b"))
    )
    assert len({unkeyed_call.prompt_hash, keyed_call.prompt_hash, other_key_call.prompt_hash}) == 3
    assert keyed_call == make_fingerprinted_call(request, KeyedHasher(b"a"))
    for keyed_block, *other_blocks in zip(
        *(
            decode_fingerprint(call.fingerprint).blocks
            for call in (keyed_call, unkeyed_call, other_key_call)
        ),
        strict=True,
    ):
        for block in other_blocks:
            assert keyed_block.digest != block.digest
            assert keyed_block.normalized_digests != block.normalized_digests
            assert (
                keyed_block.segments is None
                or keyed_block.segments.front_digests != block.segments.front_digests
            )
        assert other_blocks[0].digest.to_bytes(4, "little") not in keyed_call.fingerprint
    exported = keyed_call.fingerprint, keyed_call.prompt_hash
    KeyedHasher(b"b").apply_key(keyed_call)
    assert (keyed_call.fingerprint, keyed_call.prompt_hash) == exported
    assert (
        make_fingerprinted_call(request, KeyedHasher(b"a"), prompt_hash="mine").prompt_hash
        == "mine"
    )
    with pytest.raises(ValueError, match="different keys"):
        compare(
            decode_fingerprint(keyed_call.fingerprint),
            decode_fingerprint(other_key_call.fingerprint),
        )


@pytest.mark.parametrize(
    "invalid_body",
    [
        b"",
        b"[]",
        b'{"messages": ["secret',
        b"{}",
        b'{"input": "\xff"}',
        b'{"input":' + b"[" * 10**5,
        {"input": object()},
    ],
    ids=range(7),
)
def test_invalid_body_is_rejected_without_being_quoted(invalid_body):
    with pytest.raises(BadRecordError, match=r"^request: [a-zA-Z, ]+$") as error_info:
        make_fingerprinted_call(invalid_body)
    assert "secret" not in str(error_info.value)


JSON_KEYS = st.sampled_from(
    [
        "role",
        "content",
        "parts",
        "type",
        "text",
        "cache_control",
        "cachePoint",
        "tool_calls",
        "image",
        "data",
        "name",
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["system", "user", "text", "image", "", "}{"]),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(JSON_KEYS, children, max_size=3)
    ),
    max_leaves=8,
)


@given(JSON_VALUES, JSON_VALUES, JSON_VALUES)
def test_fingerprint_blocks_match_text_blocks_for_any_json(tools, system, messages):
    request = {"tools": tools, "system": system, "messages": messages}
    prompt = decode_fingerprint(make_fingerprinted_call(request, KeyedHasher(b"k")).fingerprint)
    text_blocks = split_request(request).blocks
    assert [block.part for block in prompt.blocks] == [block.part for block in text_blocks]
    assert set(prompt.breakpoint_ttls_s) == {
        index for index, block in enumerate(text_blocks) if block.marker_s is not None
    }


@given(st.integers(0, 10_000), st.binary(max_size=3), st.booleans())
def test_corrupt_fingerprint_is_rejected_or_remains_comparable(offset, patch, is_keyed):
    hasher = KeyedHasher(b"k")
    valid_bytes = make_fingerprinted_call(
        make_body("rules " * 20, ["a", "b"], **BREAKPOINT), hasher if is_keyed else None
    ).fingerprint
    offset %= len(valid_bytes)
    call = Call(
        "id", 0, fingerprint=valid_bytes[:offset] + patch + valid_bytes[offset + len(patch) :]
    )
    try:
        hasher.apply_key(call)
    except BadRecordError:
        return
    prompt = decode_fingerprint(call.fingerprint)
    assert len(prompt.blocks) == prompt.block_count and compare(prompt, prompt).difference is None


def test_generational_cache_is_bounded_and_retains_recent_entries():
    cache = GenerationalCache(10_000)
    for key in range(1000):
        cache.put(key, key, 50)
    assert len(cache.current_generation) <= 21
    assert cache.get_from_previous_generation(979) == 979
    assert cache.get_from_previous_generation(0) is None


@pytest.mark.parametrize(
    ("provider", "model", "minimum_tokens", "needs_marker"),
    [
        ("anthropic", "claude-sonnet-4-5-20250929", 1024, True),
        ("openrouter", "anthropic/claude-haiku-4.5", 4096, True),
        ("anthropic", "claude-opus-4-7", 2048, True),
        ("bedrock", "us.anthropic.claude-opus-4-7-v1:0", 4096, True),
        ("vertex", "claude-opus-5", 512, True),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/x", 1024, True),
        ("bedrock", "openai.gpt-5.6", 1024, False),
        ("gemini", "gemini-2.5-pro", 2048, False),
        ("anthropic", "model.gguf", 0, False),
        ("unknown", "mine", 0, False),
    ],
)
def test_cache_rule_depends_on_provider_and_model(provider, model, minimum_tokens, needs_marker):
    rule = CacheRules().get_rule(provider, model)
    assert (rule.minimum_tokens, rule.needs_marker) == (minimum_tokens, needs_marker)


def test_rule_override_changes_only_specified_fields():
    rules = CacheRules([RuleOverride(model="claude-*", minimum_tokens=7)])
    rule = rules.get_rule("anthropic", "claude-haiku-4-5")
    assert (rule.minimum_tokens, rule.lifetimes_s) == (7, (300, 3600))
    assert rules.revision != CacheRules().revision
    with pytest.raises(ValueError, match="step_tokens"):
        RuleOverride(step_tokens=0)
