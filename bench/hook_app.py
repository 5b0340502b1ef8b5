"""The application that `bench.hook` measures, as a script that peer environments can also run.

For each integer on stdin, it makes that many calls and prints their median CPU seconds on the
calling thread. For an empty line, it flushes and prints the CPU seconds of the whole process.
"""

import importlib
import itertools
import json
import statistics
import sys
import time

import httpx2
lazy from opentelemetry.sdk.trace import TracerProvider
lazy from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

# Lazy, so that each variant imports only what it uses. Peer environments have no cachewatch.
lazy import cachewatch

INSTRUMENTOR_MODULE_BY_PEER = {
    "official": "opentelemetry.instrumentation.genai.{sdk}",
    "openllmetry": "opentelemetry.instrumentation.{sdk}",
}
USAGE = {"input_tokens": 500, "cache_read_input_tokens": 24_000, "output_tokens": 90}
RESPONSE_BY_SDK = {
    "anthropic": {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": "Done."}],
        "stop_reason": "end_turn",
        "usage": USAGE,
    },
    "openai": {
        "object": "chat.completion",
        "created": 1,
        "choices": [
            {
                "index": 0,
                "finish_reason": "stop",
                "message": {"role": "assistant", "content": "Done."},
            }
        ],
        "usage": {
            "prompt_tokens": 24_500,
            "completion_tokens": 90,
            "total_tokens": 24_590,
            "prompt_tokens_details": {"cached_tokens": 24_000},
        },
    },
}


def generate_text(label, length):
    words = (f"{label}-word{index}" for index in itertools.count())
    return " ".join(itertools.islice(words, length))[:length]


def make_sdk_caller(sdk):
    """Return a function that makes one call and returns its CPU seconds on the calling thread.

    The request is 100 KB, with 20 tools and 40 messages. The last two are new in every call.
    """
    id_counter = itertools.count()
    system = generate_text("system", 20_000)
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [
        {"name": f"tool{index}", "description": generate_text(f"tool{index}", 900)}
        for index in range(20)
    ]
    turns = [
        {"role": ("assistant", "user")[index % 2], "content": generate_text(f"turn{index}", 1470)}
        for index in range(40)
    ]

    def handle_request(_):
        body = json.dumps(
            {"id": f"r{next(id_counter)}", "model": "m"} | RESPONSE_BY_SDK[sdk]
        ).encode()
        # With an iterator, the SDK streams the body as it would from a socket.
        return httpx2.Response(
            200, headers={"content-type": "application/json"}, content=iter([body])
        )

    options = {
        "api_key": "dummy",
        "base_url": "http://127.0.0.1",
        "http_client": httpx2.Client(transport=httpx2.MockTransport(handle_request)),
    }
    if sdk == "anthropic":
        api = importlib.import_module(sdk).Anthropic(**options).messages
        tools = [tool | {"input_schema": schema} for tool in tools]
        fixed_arguments, system_messages = {"system": system, "max_tokens": 100}, []
    else:
        api = importlib.import_module(sdk).OpenAI(**options).chat.completions
        tools = [{"type": "function", "function": tool | {"parameters": schema}} for tool in tools]
        fixed_arguments, system_messages = {}, [{"role": "system", "content": system}]

    def time_call_s():
        new_turns = [
            turn | {"content": f"{next(id_counter)} {turn['content']}"} for turn in turns[-2:]
        ]
        start_s = time.thread_time()
        api.create(
            model="m",
            tools=tools,
            messages=[*system_messages, *turns[:-2], *new_turns],
            **fixed_arguments,
        )
        return time.thread_time() - start_s

    return time_call_s


def install_instrumentation(variant, sdk):
    """Instrument `sdk`. Return a function that flushes and reports whether calls were recorded."""
    if variant == "uninstrumented":
        return lambda: True
    if variant == "cachewatch":
        cachewatch.instrument()
        return cachewatch.flush

    class DiscardingSpanExporter(SpanExporter):
        max_attribute_length = 0

        def export(self, spans):
            values = spans[-1].attributes.values()
            self.max_attribute_length = max(
                len(value) for value in values if isinstance(value, str)
            )
            return SpanExportResult.SUCCESS

    provider, exporter = TracerProvider(), DiscardingSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    module = importlib.import_module(INSTRUMENTOR_MODULE_BY_PEER[variant].format(sdk=sdk))
    class_name = "AnthropicInstrumentor" if sdk == "anthropic" else "OpenAIInstrumentor"
    getattr(module, class_name)().instrument(tracer_provider=provider)
    # A long attribute confirms that OpenLLMetry captured the prompt's content.
    min_expected_length = 1000 if variant == "openllmetry" else 1
    return lambda: provider.force_flush() and exporter.max_attribute_length >= min_expected_length


def main(variant, sdk):
    flush, time_call_s = install_instrumentation(variant, sdk), make_sdk_caller(sdk)
    for line in sys.stdin:
        if line.strip():
            cpu_s = statistics.median(time_call_s() for _ in range(int(line)))
        elif flush():
            cpu_s = time.process_time()
        else:
            sys.exit(f"{variant} recorded no calls")
        print(json.dumps(cpu_s), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
