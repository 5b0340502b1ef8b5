"""The server behind nginx with TLS and a path prefix, configured as in docs/deploying.md."""

import json
import re
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress

import httpx2
import pytest

from tests.support.calls import make_log_line
from tests.support.environment import PROJECT_DIRECTORY, require_dependency
from tests.support.processes import wait_until


@pytest.fixture
def proxy(cli_runner):
    nginx = require_dependency(shutil.which("nginx"), "nginx is not on PATH")
    working_directory = cli_runner.working_directory
    server = cli_runner.start_server(CACHEWATCH_TOKEN="the-token")
    openssl_command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out cert.pem -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(openssl_command.split(), cwd=working_directory, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as reserved_socket:
        port = reserved_socket.getsockname()[1]
    documented_config = re.search(
        r"```nginx\n(.+?)```", (PROJECT_DIRECTORY / "docs/deploying.md").read_text(), re.S
    )
    location_block = documented_config[1].replace("8318", str(server.port))
    temp_path_directives = "".join(
        f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (working_directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; "
        f"{temp_path_directives} server {{ listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; "
        f"ssl_certificate_key key.pem; {location_block} }} }}"
    )
    ssl_context = ssl.create_default_context(cafile=working_directory / "cert.pem")
    url = f"https://127.0.0.1:{port}/cachewatch/"
    with (
        subprocess.Popen(
            [nginx, "-p", working_directory, "-c", "nginx.conf", "-e", "stderr"]
        ) as process,
        httpx2.Client(base_url=url, verify=ssl_context, trust_env=False, timeout=60) as client,
    ):

        def is_healthy():
            with suppress(httpx2.TransportError):
                return client.get("healthz").is_success

        try:
            wait_until(is_healthy)
            yield url, client
        finally:
            process.kill()


def test_ingest_and_browser_sign_in_work_through_proxy(proxy, browser):
    url, client = proxy
    line = json.dumps(make_log_line(feature="proxied-reply"))
    assert client.post("v1/calls", content=line).status_code == 401
    headers = {"authorization": "Bearer the-token"}
    assert client.post("v1/calls", content=line, headers=headers).is_success

    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.goto(f"{url}feature?feature=proxied-reply")
        page.get_by_label("token").fill("the-token")
        page.get_by_role("button").click()
        page.get_by_text("80.0%").first.wait_for()
        assert page.url.startswith(f"{url}feature?")
        (cookie,) = [
            cookie for cookie in context.cookies() if cookie["name"].startswith("cachewatch")
        ]
        assert cookie["secure"]
