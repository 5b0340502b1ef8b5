"""`cachewatch why` on synthetic and real traffic, and the absence of prompt text in all output."""

import base64
import gzip
import json
import random
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

from cachewatch.call import Call, get_now_us
from cachewatch.fingerprint import fill_fingerprint, fingerprint_of
from cachewatch.paths import get_spool_directory
from cachewatch.spool_format import decode_records
from cachewatch.usage import fill_usage
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import query_miss_findings
from cachewatch_ingest.store import CallStore
from tests.support.calls import make_log_line
from tests.support.environment import require_shared_data
from tests.support.miss_simulation.generator import generate_text
from tests.support.mock_provider import MockProvider

CACHE_WRITE_USAGE = {
    "input_tokens": 200,
    "cache_creation_input_tokens": 1800,
    "cache_read_input_tokens": 0,
}


def write_log(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def make_timestamped_lines(text, **fields):
    system = [{"type": "text", "cache_control": {"type": "ephemeral"}}]
    return [
        make_log_line(
            time=f"2026-12-07T12:{minute:02}:00Z",
            usage=CACHE_WRITE_USAGE,
            request={
                "system": [system[0] | {"text": f"It is 12:{minute:02}:00. {text}"}],
                "messages": [{"role": "user", "content": f"{text[:700]} {minute}"}],
            },
            **fields,
        )
        for minute in range(12)
    ]


def test_why_reports_location_cost_and_fix(cli_runner, tmp_path):
    lines = make_timestamped_lines(generate_text(7000, random.Random(0)), feature="reply\x1b[31m")
    assert cli_runner.run("import", write_log(tmp_path / "log.jsonl", lines)).returncode == 0
    top_finding, first_use = cli_runner.run_json("why")["findings"]
    expected = {"service": "shop", "cause": "prefix_changed", "where": "system", "calls": 11}
    assert (
        top_finding.items() >= (expected | {"change": "timestamp", "missed_tokens": 19_800}).items()
    )
    assert top_finding["lost_usd"] == pytest.approx(19_800 * 3.45e-6)
    assert first_use["cause"] == "first_use"
    output = cli_runner.run("why").stdout
    assert "is in the first 64 characters" in " ".join(output.split())
    assert "Fix: Move the timestamp" in output and "\x1b" not in output


def test_real_agent_logs_report_expiry_only_from_timing(cli_runner, tmp_path):
    traces = require_shared_data("traces")
    with tarfile.open(traces / "claude_code_transcripts.tar.gz") as archive:
        archive.extractall(tmp_path / "claude", filter="data")
    cli_runner.run(
        "import", tmp_path / "claude", traces / "pi_1.jsonl.gz", traces / "pi_2.jsonl.gz"
    )
    findings = cli_runner.run_json("why")["findings"]
    pi_call_count_by_cause = {
        finding["cause"]: finding["calls"] for finding in findings if finding["service"] == "pi"
    }
    assert (
        pi_call_count_by_cause.keys() == {"expired", "unknown", "first_use"}
        and pi_call_count_by_cause["expired"] == 5
    )
    assert all(finding["where"] is None for finding in findings)


@pytest.fixture
def template_with_tools(monkeypatch):
    """The test model has no chat template, and llama-server's fallback omits the tools."""
    monkeypatch.setenv(
        "LLAMA_ARG_CHAT_TEMPLATE",
        "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n"
        "{% endfor %}{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>",
    )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_miss_causes_are_classified_against_llama_server(
    analysis_context, template_with_tools, llama_server, path
):
    is_chat = "chat" in path

    def send_request(feature, call_index, system, tools, turns):
        messages = [
            {"role": ("user", "assistant")[index % 2], "content": text}
            for index, text in enumerate(turns)
        ]
        schema = {"type": "object", "properties": {}}
        body = {"model": "tiny", "max_tokens": 1, "messages": messages}
        if is_chat:
            messages.insert(0, {"role": "system", "content": system})
            specs = [
                {"name": name, "description": description, "parameters": schema}
                for name, description in tools
            ]
            body["tools"] = [{"type": "function", "function": spec} for spec in specs]
        else:
            body["system"] = system
            body["tools"] = [
                {"name": name, "description": description, "input_schema": schema}
                for name, description in tools
            ]
        provider = "openai" if is_chat else "anthropic"
        call = Call(f"{feature}{call_index}", get_now_us(), feature=feature, provider=provider)
        response = httpx2.post(llama_server + path, json=body, trust_env=False, timeout=90)
        call.model = response.raise_for_status().json()["model"]
        call.duration_ms = (get_now_us() - call.start_us) / 1000
        fill_usage(call, response.json()["usage"])
        fill_fingerprint(call, body)
        analysis_context.store.add_calls([call])

    rng = random.Random(0)
    for feature in ("healthy", "prefix", "tools", "history"):
        system = generate_text(600, rng)
        tools = [
            (f"{feature}_{name}", generate_text(100, rng)) for name in "abc" if feature == "tools"
        ]
        turns = [generate_text(200, rng) for _ in range(9)]
        for index in range(5):
            timestamp = f"It is 09:0{index}:00. " if feature == "prefix" else ""
            history = (
                turns[: 2 * index + 1] if feature in ("healthy", "history") else [f"Case {index}?"]
            )
            if feature == "history":
                history = history[-5:]
            send_request(
                feature, index, timestamp + system, tools[index % 3 :] + tools[: index % 3], history
            )
    top_cause_by_feature = {}
    for finding in query_miss_findings(analysis_context, CallFilter()):
        if finding.is_avoidable:
            top_cause_by_feature.setdefault(
                finding.feature, (finding.cause, finding.part, finding.change)
            )
    assert top_cause_by_feature == {
        "prefix": ("prefix_changed", "system", "timestamp"),
        "tools": ("prefix_changed", "tools", "order"),
        "history": ("history_rewritten", "messages", "text"),
    }


SECRET = "quokkazebra"
APP_SOURCE = f"""
import logging, sys
import anthropic, openai, cachewatch

logging.basicConfig(level=logging.WARNING)
logging.getLogger("cachewatch").setLevel(logging.DEBUG)
cachewatch.instrument(service="app")
text = "{SECRET} " * 300
schema = {{"type": "object", "properties": {{"{SECRET}": {{"type": "string"}}}}}}
user = [{{"role": "user", "content": text}}]
anthropic.Anthropic(base_url=sys.argv[1], api_key="x").messages.create(
    model="claude-sonnet-4-5", max_tokens=9, system=text, messages=user,
    tools=[{{"name": "visible_tool", "description": text, "input_schema": schema}}],
)
openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="x").chat.completions.create(
    model="gpt-4.1", messages=user, prompt_cache_key="{SECRET}",
)
cachewatch.record({{"usage": {{"input_tokens": 1}}}}, request=b'{{"messages": ["{SECRET}')
cachewatch.flush()
"""


class RecordingHandler(BaseHTTPRequestHandler):
    """Replaces the cachewatch server, and records the headers and bodies of requests."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_gzip = self.headers["Content-Encoding"] == "gzip"
        self.server.received_headers += f"{self.path}{self.headers}".encode()
        self.server.received_bodies += gzip.decompress(body) if is_gzip else body
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_prompt_text_is_absent_from_data_directory_requests_and_logs(cli_runner, tmp_path):
    def run_app(**variables):
        command = [sys.executable, "-c", APP_SOURCE, provider.url]
        return subprocess.run(
            command, env=cli_runner.env | variables, capture_output=True, check=True
        )

    def read_data_directory():
        return b"".join(
            path.read_bytes() for path in cli_runner.data_directory.rglob("*") if path.is_file()
        )

    with (
        MockProvider() as provider,
        HTTPServer(("127.0.0.1", 0), RecordingHandler) as recording_server,
    ):
        recording_server.received_headers = recording_server.received_bodies = b""
        threading.Thread(target=recording_server.serve_forever, daemon=True).start()
        app_results = [
            run_app(),
            run_app(CACHEWATCH_ENDPOINT=f"http://127.0.0.1:{recording_server.server_port}"),
        ]
        recording_server.shutdown()
        assert SECRET in str(provider.requests)
    spool = b"".join(
        path.read_bytes() for path in get_spool_directory(cli_runner.data_directory).iterdir()
    )
    lines = make_timestamped_lines(f"{SECRET} " * 700)
    log_path = write_log(
        tmp_path / "log.jsonl", [*lines, make_log_line(request=f'{{"system": "{SECRET}')]
    )
    server = cli_runner.start_server()
    response_body = server.http.post("/v1/calls", content=log_path.read_bytes()).content
    command_results = [cli_runner.run("import", log_path), cli_runner.run("why")]
    command_results.append(cli_runner.run("export", tmp_path / "export.jsonl"))
    server.stop()
    export_text = (tmp_path / "export.jsonl").read_text()
    # The database compresses its columns, so also search the decoded values.
    store = CallStore.open(cli_runner.data_directory)
    fingerprints = b"".join(
        call.fingerprint or b"" for batch in store.scan_calls() for call in batch
    )
    stored_content = repr(list(store.scan_calls())).encode() + (
        store.get_state("derived/misses") or b""
    )
    store.close()
    sent_fingerprints = [
        [call.fingerprint or b"" for call in decode_records(records).calls]
        for records in (spool, recording_server.received_bodies)
    ]
    for content in (*map(b"".join, sent_fingerprints), fingerprints):
        assert b"visible_tool" in content and SECRET.encode() not in content
    assert "prefix_changed" in command_results[1].stdout
    outputs = [
        spool,
        recording_server.received_bodies,
        recording_server.received_headers,
        response_body,
        stored_content,
        read_data_directory(),
        server.log_path.read_bytes(),
    ]
    outputs += [export_text.encode(), *(run.stdout + run.stderr for run in app_results)]
    outputs += [(run.stdout + run.stderr).encode() for run in command_results]
    assert not [index for index, output in enumerate(outputs) if SECRET.encode() in output]
    unkeyed_digest = fingerprint_of(lines[0]["request"]).blocks[0].digest.to_bytes(4, "little")
    exported_fingerprints = [
        json.loads(line).get("fingerprint") or "" for line in export_text.splitlines()
    ]
    assert unkeyed_digest not in fingerprints + b"".join(
        map(base64.b64decode, exported_fingerprints)
    )
