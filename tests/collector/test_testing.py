"""The prefix assertions of `cachewatch.testing`."""

import subprocess
import sys
import time
import uuid
from datetime import UTC, date, datetime

import pytest

from cachewatch.testing import assert_same_prefix, assert_stable_prefix

SYSTEM_PROMPT = "Answer from the returns policy. " * 200
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def make_text_block(value, **extra_fields):
    return {"type": "text", "text": value, **extra_fields}


def make_messages_request(question, *system, **extra_fields):
    return {
        "model": "claude-sonnet-4-5",
        "system": list(system) or [make_text_block(SYSTEM_PROMPT, **BREAKPOINT)],
        "messages": [{"role": "user", "content": question}],
    } | extra_fields


def make_chat_request(question, system=SYSTEM_PROMPT):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": "gpt-4.1", "messages": messages}


def make_responses_request(question, system=SYSTEM_PROMPT):
    return {"model": "gpt-4.1", "instructions": system, "input": question}


def make_request_with_breakpoint(question, system=SYSTEM_PROMPT):
    return make_messages_request(question, make_text_block(system, **BREAKPOINT))


@pytest.mark.parametrize(
    "build", [make_messages_request, make_chat_request, make_responses_request]
)
def test_stable_prefix_accepts_static_prompt(build):
    assert_stable_prefix(build, "Where is my order?", "Can I return it?")


@pytest.mark.parametrize(
    "make_request", [make_request_with_breakpoint, make_chat_request, make_responses_request]
)
@pytest.mark.parametrize(
    "get_volatile_value",
    [
        date.today,
        time.time,
        lambda: datetime.now(UTC).year,
        lambda: time.strftime("%A"),
        uuid.uuid4,
    ],
)
def test_stable_prefix_rejects_time_dependent_or_random_system_prompt(
    make_request, get_volatile_value
):
    with pytest.raises(AssertionError, match="at a later time") as error_info:
        assert_stable_prefix(
            lambda: make_request("Hello", f"Now: {get_volatile_value()}\n{SYSTEM_PROMPT}")
        )
    assert "system block 1" in str(error_info.value)
    assert "A: Now: " in str(error_info.value)


def test_stable_prefix_rejects_input_in_prefix_and_quotes_both_texts():
    with pytest.raises(AssertionError, match=r"(?s)input 1 and input 3.*A: For Ann.*B: For Bob"):
        assert_stable_prefix(
            lambda user: make_chat_request("Hi", f"For {user}. {SYSTEM_PROMPT}"),
            "Ann",
            "Ann",
            "Bob",
        )


def test_stable_prefix_allows_changes_after_last_breakpoint():
    def build_request(user, **extra_fields):
        return make_messages_request(
            "Hi",
            make_text_block(SYSTEM_PROMPT, **BREAKPOINT),
            make_text_block(f"{user} at {time.time()}"),
            **extra_fields,
        )

    assert_stable_prefix(build_request, "Ann", "Bob")
    with pytest.raises(AssertionError, match="system block 2"):
        assert_stable_prefix(lambda: build_request("Ann", **BREAKPOINT))


def test_stable_prefix_allows_timestamp_in_last_message():
    assert_stable_prefix(
        lambda question: make_messages_request(f"{time.time()} {question}", **BREAKPOINT),
        "one",
        "two",
    )


def test_stable_prefix_includes_message_part_with_breakpoint():
    def build_request(question, heading=""):
        return make_messages_request(
            [make_text_block(heading + SYSTEM_PROMPT, **BREAKPOINT), make_text_block(question)]
        )

    assert_stable_prefix(build_request, "one", "two")
    with pytest.raises(AssertionError, match="message 1"):
        assert_stable_prefix(lambda question: build_request(question, question), "one", "two")


def test_stable_prefix_requires_common_prefix_in_single_message_prompt():
    assert_stable_prefix(lambda question: {"input": SYSTEM_PROMPT + question}, "one", "two")
    with pytest.raises(AssertionError):
        assert_stable_prefix(lambda question: {"input": question + SYSTEM_PROMPT}, "one", "two")


def test_same_prefix_rejects_only_settings_that_invalidate_static_prefix():
    assert_same_prefix(
        make_messages_request("one"), make_messages_request("two", tool_choice={"type": "any"})
    )
    with pytest.raises(AssertionError, match="setting model differs"):
        assert_same_prefix(
            make_messages_request("one"), make_messages_request("one", model="claude-opus-4-5")
        )


def test_static_blocks_argument_allows_per_tenant_block():
    def build_request(tenant):
        return make_messages_request(
            "Hi",
            make_text_block(SYSTEM_PROMPT, **BREAKPOINT),
            make_text_block(tenant, **BREAKPOINT),
        )

    assert_stable_prefix(build_request, "Acme", "Initech", static_blocks=1)
    with pytest.raises(AssertionError):
        assert_stable_prefix(build_request, "Acme", "Initech")


def test_stable_prefix_rejects_async_builder_that_mutates_shared_list():
    tools = [{"name": "search"}, {"name": "refund"}]

    async def build_request():
        tools.reverse()
        return make_messages_request("Hi", tools=tools)

    with pytest.raises(AssertionError, match="tool search, which is moved"):
        assert_stable_prefix(build_request)


def test_testing_module_imports_no_server_dependency():
    script = "import sys, cachewatch.testing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "cachewatch.testing" in modules
    assert not {"duckdb", "sqlalchemy", "typer", "pydantic", "genai_prices"} & set(modules)


def run_without_time_machine(statement):
    script = f"""
import sys
sys.modules["time_machine"] = None  # Makes its import raise ModuleNotFoundError.
from cachewatch.testing import assert_same_prefix, assert_stable_prefix
{statement}
"""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_assert_same_prefix_works_without_time_machine():
    request, other_question = make_chat_request("one"), make_chat_request("two")
    other_system = make_chat_request("one", "Hi")
    passing_result = run_without_time_machine(f"assert_same_prefix({request}, {other_question})")
    assert (passing_result.returncode, passing_result.stderr) == (0, "")
    failing_result = run_without_time_machine(f"assert_same_prefix({request}, {other_system})")
    assert "AssertionError: The static prefix changes" in failing_result.stderr


def test_assert_stable_prefix_without_time_machine_raises_with_the_install_command():
    result = run_without_time_machine(f"assert_stable_prefix(lambda: {make_chat_request('one')})")
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ModuleNotFoundError: assert_stable_prefix requires time-machine")
    assert 'pip install "/path/to/clone[testing]"' in error
    assert "pip install time-machine" in error


def test_stable_prefix_accepts_message_list_and_rejects_text():
    assert_stable_prefix(lambda question: make_chat_request(question)["messages"], "one", "two")
    with pytest.raises(TypeError, match="build must return"):
        assert_stable_prefix(lambda: SYSTEM_PROMPT)
