"""The official Python and Node OTLP exporters, sending to a real server."""

import shutil
import subprocess

import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support.environment import PROJECT_DIRECTORY, require_dependency
from tests.support.processes import TIMEOUT_S, make_clean_environment
from tests.support.spans import DEFAULT_SPAN_ATTRIBUTES

NODE_DIRECTORY = PROJECT_DIRECTORY / "tests/node"


def assert_three_calls_per_service(server, services):
    rows = server.get_report(by="service,feature,version")["rows"]
    assert [(row["service"], row["feature"], row["version"]) for row in rows] == [
        (service, "reply", "7") for service in sorted(services)
    ]
    for row in rows:
        assert (row["calls"], row["cache_read_tokens"], row["hit_ratio"]) == (3, 24_000, 0.8)
        assert row["input_cost_usd"] == pytest.approx(3 * 0.00915)


def test_server_ingests_spans_from_python_exporter(cli_runner):
    server = cli_runner.start_server()
    for compression in (Compression.Gzip, Compression.NoCompression):
        resource = Resource({"service.name": compression.value, "service.version": "7"})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(
            f"{server.url}/v1/traces", compression=compression, timeout=TIMEOUT_S
        )
        provider.add_span_processor(BatchSpanProcessor(exporter))
        tracer = provider.get_tracer("my-app")
        with tracer.start_as_current_span("POST /ask"):
            for _ in range(3):
                tracer.start_span(
                    "chat", attributes=DEFAULT_SPAN_ATTRIBUTES | {"cachewatch.feature": "reply"}
                ).end()
        provider.shutdown()
    assert_three_calls_per_service(server, ["gzip", "none"])


def test_server_ingests_spans_from_node_exporters(cli_runner):
    node = require_dependency(shutil.which("node"), "Node is not on PATH")
    require_dependency(
        (NODE_DIRECTORY / "node_modules").exists(),
        "run `npm install --no-package-lock` in tests/node",
    )
    server = cli_runner.start_server()
    variants = [("http", "none"), ("http", "gzip"), ("proto", "none"), ("proto", "gzip")]
    for variant in variants:
        command = [node, NODE_DIRECTORY / "export.js", f"{server.url}/v1/traces", *variant]
        subprocess.run(command, env=make_clean_environment(), check=True, timeout=TIMEOUT_S)
    assert_three_calls_per_service(
        server, [f"node-{encoding}-{compression}" for encoding, compression in variants]
    )
