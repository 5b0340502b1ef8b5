"""Tokens, sign-in, and the Host and Origin checks of the server."""

import json

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.calls import make_log_line
from tests.support.processes import CliRunner

PROTECTED_ROUTES = [
    ("POST", "/v1/calls"),
    ("POST", "/v1/traces"),
    ("POST", "/v1/spool"),
    ("POST", "/api/operations/v2.analysis.build_report"),
    ("GET", "/api/report"),
    ("GET", "/api/why"),
    ("GET", "/api/alerts"),
    ("GET", "/metrics"),
    ("GET", "/"),
    ("GET", "/_stcore/host-config"),
]


@pytest.fixture(scope="module")
def loopback_server(tmp_path_factory):
    cli_runner = CliRunner(tmp_path_factory.mktemp("open"))
    yield cli_runner.start_server()
    cli_runner.close()


@pytest.fixture(scope="module")
def authenticated_server(tmp_path_factory):
    """Bound to 0.0.0.0, so the server generates a token. The tests connect over loopback."""
    cli_runner = CliRunner(tmp_path_factory.mktemp("authenticated"))
    server = cli_runner.start_server("--host", "0.0.0.0", CACHEWATCH_INGEST_TOKEN="only-ingest")
    yield cli_runner, server, (cli_runner.data_directory / "token").read_text().strip()
    cli_runner.close()


def make_bearer_header(token):
    return {"authorization": f"Bearer {token}"}


def can_open_websocket(server, **headers):
    try:
        url = f"ws://127.0.0.1:{server.port}/_stcore/stream"
        with connect(url, additional_headers=headers, proxy=None):
            return True
    except InvalidStatus:
        return False


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example"},
        {"host": "127.0.0.1.example"},
        {"host": "["},
        {"origin": "https://page.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"x-forwarded-for": "127.0.0.2"},
    ],
)
def test_foreign_host_origin_or_unconfigured_proxy_gets_403(loopback_server, headers):
    for method, path in PROTECTED_ROUTES:
        assert loopback_server.http.request(method, path, headers=headers).status_code == 403


def test_websocket_accepts_only_same_origin(loopback_server):
    assert can_open_websocket(loopback_server, origin=loopback_server.url)
    assert not can_open_websocket(loopback_server, origin="http://localhost:1")
    localhost_headers = {"host": f"localhost:{loopback_server.port}"}
    assert loopback_server.http.get("/", headers=localhost_headers).status_code == 200


def test_non_loopback_server_requires_token_except_for_healthz(authenticated_server):
    _, server, token = authenticated_server
    for method, path in PROTECTED_ROUTES:
        for headers in ({}, make_bearer_header("wrong"), {"authorization": b"Bearer \xe9"}):
            assert server.http.request(method, path, headers=headers).status_code == 401
        assert (
            server.http.request(method, path, headers=make_bearer_header(token)).status_code != 401
        )
    assert not can_open_websocket(server)
    assert can_open_websocket(server, **make_bearer_header(token))
    assert server.http.get("/healthz").status_code == 200
    assert token not in server.log_path.read_text()


def test_ingest_token_authorises_only_ingest_routes(authenticated_server):
    _, server, _ = authenticated_server
    headers = make_bearer_header("only-ingest")
    assert server.http.post(
        "/v1/calls", content=json.dumps(make_log_line()), headers=headers
    ).is_success
    for method, path in PROTECTED_ROUTES[3:]:
        assert server.http.request(method, path, headers=headers).status_code == 403
    assert not can_open_websocket(server, **headers)
    assert server.http.get("/?token=only-ingest").status_code == 401


def test_sign_in_sets_cookie_and_redirects_to_requested_page(authenticated_server):
    _, server, token = authenticated_server
    with httpx2.Client(base_url=server.url, trust_env=False, follow_redirects=True) as client:
        assert client.post("/feature?feature=a", data={"token": "wrong"}).status_code == 401
        page = client.post("/feature?feature=a", data={"token": token})
        assert (page.status_code, str(page.url)) == (200, f"{server.url}/feature?feature=a")
        ((name, value),) = client.cookies.items()
    assert token not in value
    assert can_open_websocket(server, cookie=f"{name}={value}")
    assert not can_open_websocket(server, cookie=f"{name}={value}", origin="https://page.example")


def test_command_requires_token_only_without_access_to_data_directory(
    authenticated_server, tmp_path
):
    cli_runner, server, token = authenticated_server
    remote_runner = CliRunner(tmp_path)
    rejected_result = remote_runner.run("report", CACHEWATCH_ENDPOINT=server.url)
    assert (rejected_result.returncode, "token" in rejected_result.stderr) == (2, True)
    remote_report = remote_runner.run_json(
        "report", CACHEWATCH_ENDPOINT=server.url, CACHEWATCH_TOKEN=token
    )
    assert remote_report == cli_runner.run_json("report")
