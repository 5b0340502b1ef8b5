"""The hook with real frameworks, each in a subprocess, against a mock provider on loopback."""

from contextlib import closing

import pytest

from cachewatch.call import SourceLayer
from tests.collector.hook.instrumented_app import (
    EXPECTED_TOKEN_COUNTS,
    InstrumentedApp,
    get_recorded_token_counts,
    wait_for_success,
)
from tests.support.environment import PROJECT_DIRECTORY, require_dependency
from tests.support.mock_provider import MockProvider

BIN_DIRECTORY = PROJECT_DIRECTORY / ".venv-frameworks/bin"
OFFLINE_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OPENAI_API_KEY": "dummy",
    "ANTHROPIC_API_KEY": "dummy",
    "GEMINI_API_KEY": "dummy",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION_NAME": "us-east-1",
}


@pytest.fixture
def framework_runner(tmp_path):
    """A function that runs a script, asserts one call per request, and returns the calls."""
    require_dependency((BIN_DIRECTORY / "python").exists(), ".venv-frameworks is not installed")

    def run_script(code, *launcher_command):
        with MockProvider() as provider, closing(InstrumentedApp(tmp_path)) as app:
            command = [*launcher_command, BIN_DIRECTORY / "python", app.write_script(code)]
            # The mock is also the proxy, so it rejects any download that a framework attempts.
            variables = OFFLINE_VARIABLES | dict.fromkeys(
                ["URL", "https_proxy", "HTTPS_PROXY"], provider.url
            )
            _, stderr = wait_for_success(app.start_process(*command, **variables))
        calls = app.read_calls()
        assert "cachewatch" not in stderr
        assert len(calls) == len(provider.requests)
        assert all(call.fingerprint and call.distance == SourceLayer.WIRE for call in calls)
        assert all(call.status == "ok" for call in calls)
        return calls

    return run_script


def test_langchain_calls_are_recorded_with_features(framework_runner):
    calls = framework_runner("""
        import asyncio
        cachewatch.instrument()
        from langchain_anthropic import ChatAnthropic
        from langchain_openai import ChatOpenAI

        url = os.environ["URL"]
        models = [
            ChatAnthropic(model="claude-sonnet-4-5", base_url=url),
            ChatOpenAI(model="gpt-5", base_url=url, stream_usage=True),
        ]

        def summarise_text(model):
            model.invoke("Hi")
            list(model.stream("Hi"))
            with cachewatch.feature("batch"):
                model.batch(["a", "b"])

        async def translate_text():
            for model in models:
                await model.ainvoke("Hi")

        for model in models:
            summarise_text(model)
        asyncio.run(translate_text())
    """)
    assert [call.feature for call in calls] == [
        *["summarise_text", "summarise_text", "batch", "batch"] * 2,
        *["translate_text"] * 2,
    ]
    assert {get_recorded_token_counts(call) for call in calls} == {EXPECTED_TOKEN_COUNTS}


def test_litellm_calls_with_spans_are_recorded_once(framework_runner):
    calls = framework_runner("""
        import asyncio
        cachewatch.instrument()
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        import litellm
        litellm.callbacks = ["otel"]

        MESSAGES = [dict(role="user", content="Hi")]
        REQUESTS = [
            dict(model=model, api_base=os.environ["URL"], messages=MESSAGES)
            for model in (
                "anthropic/claude-sonnet-4-5",
                "openai/gpt-4o",
                "bedrock/us.anthropic.claude-sonnet-4-5-20250929-v1:0",
                "gemini/gemini-2.5-flash",
            )
        ]
        STREAM_OPTIONS = dict(stream=True, stream_options=dict(include_usage=True))

        async def main():
            for request in REQUESTS:
                with cachewatch.feature("reply"):
                    litellm.completion(**request)
                    list(litellm.completion(**request, **STREAM_OPTIONS))
                    await litellm.acompletion(**request)
                    stream = await litellm.acompletion(**request, **STREAM_OPTIONS)
                    [_ async for _ in stream]
            await asyncio.sleep(0.5)  # LiteLLM creates its spans in the background.

        asyncio.run(main())
    """)
    expected_providers = ["anthropic", "openai", "bedrock", "gemini"]
    assert [call.provider for call in calls] == [
        name for name in expected_providers for _ in range(4)
    ]
    assert {(call.feature, call.input_tokens, call.cache_read_tokens) for call in calls} == {
        ("reply", 10_000, 8000)
    }


def test_pydantic_ai_calls_with_spans_are_recorded_once(framework_runner):
    calls = framework_runner("""
        import asyncio
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        os.environ["ANTHROPIC_BASE_URL"] = os.environ["OPENAI_BASE_URL"] = os.environ["URL"]
        from pydantic_ai import Agent
        cachewatch.instrument()

        async def plan_trip(model):
            agent = Agent(model, name="planner", instructions="Be brief.")
            await agent.run("Hi")
            async with agent.run_stream("Hi") as result:
                await result.get_output()

        async def main():
            await plan_trip("anthropic:claude-sonnet-4-5")
            Agent.instrument_all()
            for model in ("anthropic:claude-sonnet-4-5", "openai-chat:gpt-5", "openai:gpt-5"):
                await plan_trip(model)

        asyncio.run(main())
    """)
    assert [call.feature for call in calls] == ["plan_trip"] * 2 + ["planner"] * 6
    assert {get_recorded_token_counts(call) for call in calls} == {EXPECTED_TOKEN_COUNTS}


def test_opentelemetry_instrument_records_gemini_calls_over_aiohttp(framework_runner):
    code = """
        import asyncio
        from google import genai

        async def main():
            async with genai.Client(http_options={"base_url": os.environ["URL"]}).aio as client:
                request = dict(model="gemini-2.5-flash", contents="Hi")
                await client.models.generate_content(**request)
                [_ async for _ in await client.models.generate_content_stream(**request)]

        asyncio.run(main())
        assert "aiohttp" in sys.modules
    """
    calls = framework_runner(code, BIN_DIRECTORY / "opentelemetry-instrument")
    assert [(call.service, call.cache_read_tokens) for call in calls] == [("shop", 8000)] * 2
