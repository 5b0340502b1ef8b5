"""CPU time to convert spans and usage objects to calls, compared with only decoding them."""

import json
import random
from collections.abc import Callable
from functools import partial

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from cachewatch.call import Call
from cachewatch.usage import fill_usage
from cachewatch_ingest import otlp
from tests.support.measurement import measure_cpu_time_s
from tests.support.spans import CAPTURES_DIRECTORY, iter_spans, load_capture, to_protobuf

SPAN_COUNT = 512
CAPTURE_NAMES = (
    "anthropicsdk-2.25.0-anthropic-warm",
    "otel-1.3b0-chat-warm",
    "openinference-3.1.0-anthropic-warm",
    "litellm-1.115.1-anthropic-warm",
    "otel-1.3b0-anthropic-content",
)


def make_span_batch(name: str) -> dict[str, object]:
    """Return the capture `name` with its first span repeated, with random ids and token counts."""
    document = load_capture(CAPTURES_DIRECTORY / f"{name}.json")
    template, rng = json.dumps(next(iter_spans(document))), random.Random(1)
    spans = [json.loads(template) for _ in range(SPAN_COUNT)]
    for span in spans:
        span["traceId"], span["spanId"] = rng.randbytes(16).hex(), rng.randbytes(8).hex()
        for attribute in span["attributes"]:
            key, value = attribute["key"], attribute["value"]
            if "token" in key and "max" not in key and int(value.get("intValue", 0)):
                value["intValue"] = str(int(value["intValue"]) + rng.randrange(100))
            elif key.endswith(".id"):
                value["stringValue"] = rng.randbytes(12).hex()
    document["resourceSpans"][0]["scopeSpans"][0]["spans"] = spans
    return document


def measure_cpu_us_per_item(operation: Callable[[], object], item_count: int) -> float:
    return min(measure_cpu_time_s(operation) for _ in range(7)) / item_count * 1e6


def decode_protobuf_to_dict(body: bytes) -> object:
    return MessageToDict(TracesData.FromString(body))


def main() -> None:
    print(f"{'µs per span':38} protobuf  to dict  ratio     JSON    loads  ratio")
    for name in CAPTURE_NAMES:
        document = make_span_batch(name)
        line = f"{name:38}"
        for body, media_type, decode_baseline in (
            (to_protobuf(document), otlp.PROTOBUF_MEDIA_TYPE, decode_protobuf_to_dict),
            (json.dumps(document).encode(), otlp.JSON_MEDIA_TYPE, json.loads),
        ):
            parse_us = measure_cpu_us_per_item(
                partial(otlp.decode_traces, body, media_type), SPAN_COUNT
            )
            baseline_us = measure_cpu_us_per_item(partial(decode_baseline, body), SPAN_COUNT)
            line += f"{parse_us:9.1f}{baseline_us:9.1f}{parse_us / baseline_us:7.2f}"
        print(line)
    usage = {"input_tokens": 9, "cache_read_input_tokens": 8000, "output_tokens": 90}
    calls = [Call(id="", start_us=0) for _ in range(10_000)]
    fill_usage_us = measure_cpu_us_per_item(
        lambda: [fill_usage(call, usage) for call in calls], len(calls)
    )
    print(f"fill_usage: {fill_usage_us:.2f} µs")


if __name__ == "__main__":
    main()
