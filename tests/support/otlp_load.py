"""An OTLP load generator. Its spans match the official instrumentation's without content."""

import random
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SPANS_PER_REQUEST = 512  # The default batch size of the OpenTelemetry SDKs.
_SENDER_COUNT = 4
_MAX_ATTEMPT_COUNT = 600
# Placeholders have the length of the real values, so they can be replaced in the encoded bytes.
# That is much faster than encoding each request.
_TRACE_ID_PLACEHOLDER = b"T" * 16
_SPAN_ID_PLACEHOLDER = b"T" * 8
_RESPONSE_ID_PLACEHOLDER = "R" * 24
_TIME_NS_PLACEHOLDER = 0x5A5A5A5A5A5A5A5A


def _build_request_template(seed: int) -> bytes:
    """Encode a request with `%b` for each span's trace id, span id, start, end and response id."""
    rng = random.Random(seed)
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    _add_attributes(
        resource_spans.resource, {"service.name": f"service-{seed % 4}", "service.version": "v1"}
    )
    scope_spans = resource_spans.scope_spans.add()
    scope_spans.scope.name = "opentelemetry.instrumentation.genai.anthropic"
    for _ in range(SPANS_PER_REQUEST):
        span = scope_spans.spans.add(
            name="chat claude-sonnet-4-5",
            kind=3,
            trace_id=_TRACE_ID_PLACEHOLDER,
            span_id=_SPAN_ID_PLACEHOLDER,
            start_time_unix_nano=_TIME_NS_PLACEHOLDER,
            end_time_unix_nano=_TIME_NS_PLACEHOLDER,
        )
        prefix_tokens = rng.randrange(2_000, 30_000)
        read_tokens = prefix_tokens if rng.random() < 0.9 else 0
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.request.model": "claude-sonnet-4-5",
            "gen_ai.request.max_tokens": 1024,
            "gen_ai.response.model": "claude-sonnet-4-5-20250929",
            "gen_ai.response.id": f"msg_{_RESPONSE_ID_PLACEHOLDER}",
            "gen_ai.prompt.name": f"feature-{rng.randrange(5)}",
            "gen_ai.usage.input_tokens": prefix_tokens + rng.randrange(50, 900),
            "gen_ai.usage.cache_read.input_tokens": read_tokens,
            "gen_ai.usage.cache_write.input_tokens": prefix_tokens - read_tokens,
            "gen_ai.usage.output_tokens": rng.randrange(1, 700),
            "server.address": "api.anthropic.com",
            "server.port": 443,
        }
        _add_attributes(span, attributes)
    template = request.SerializeToString().replace(b"%", b"%%")
    for placeholder in (
        _TRACE_ID_PLACEHOLDER,
        _SPAN_ID_PLACEHOLDER,
        _TIME_NS_PLACEHOLDER.to_bytes(8),
        _RESPONSE_ID_PLACEHOLDER.encode(),
    ):
        template = template.replace(placeholder, b"%b")
    return template


def _add_attributes(message, attributes: dict[str, str | int]) -> None:
    for key, value in attributes.items():
        field = "int_value" if isinstance(value, int) else "string_value"
        message.attributes.add(key=key, value={field: value})


def generate_requests(request_count: int, max_duration_s: float = float("inf")) -> Iterator[bytes]:
    """Yield `request_count` bodies of unique spans that end now. Stop after `max_duration_s`."""
    templates = [_build_request_template(seed) for seed in range(16)]
    rng = random.Random()
    deadline = time.monotonic() + max_duration_s
    for index in range(request_count):
        if time.monotonic() > deadline:
            return
        values = []
        for end_ns in range(now_ns := time.time_ns(), now_ns + 1000 * SPANS_PER_REQUEST, 1000):
            id_bytes = rng.randbytes(36)
            values += (id_bytes[:16], id_bytes[16:24], (end_ns - 2 * 10**9).to_bytes(8, "little"))
            values += (end_ns.to_bytes(8, "little"), id_bytes[24:].hex().encode())
        yield templates[index % len(templates)] % tuple(values)


def send_requests(url: str, bodies: Iterable[bytes]) -> int:
    """Post `bodies` concurrently, retrying as exporters do. Return the acknowledged span count."""
    headers = {"content-type": "application/x-protobuf"}
    pending_bodies = iter(bodies)
    # A generator is not thread-safe, so a single producer thread advances `pending_bodies`.
    with httpx2.Client(trust_env=False, timeout=120) as client, ThreadPoolExecutor(1) as producer:

        def run_sender(_: int) -> int:
            acknowledged_count = 0
            while body := producer.submit(next, pending_bodies, None).result():
                for _ in range(_MAX_ATTEMPT_COUNT):
                    response = client.post(f"{url}/v1/traces", content=body, headers=headers)
                    if response.status_code not in (429, 503):
                        break
                    time.sleep(0.2)
                response.raise_for_status()
                acknowledged_count += SPANS_PER_REQUEST
            return acknowledged_count

        with ThreadPoolExecutor(_SENDER_COUNT) as pool:
            return sum(pool.map(run_sender, range(_SENDER_COUNT)))
