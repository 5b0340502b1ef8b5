"""Helpers that run cachewatch commands and servers as subprocesses on a test's data directory."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx2

TIMEOUT_S = 90


def wait_until(condition, timeout_s=TIMEOUT_S):
    """Poll `condition` and return its first truthy result. Fail the test after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s waiting for {condition}"
        time.sleep(0.05)
    return result


def make_clean_environment(**variables):
    """Return `os.environ` without cachewatch and OpenTelemetry settings, plus `variables`.

    AWS metadata lookups are disabled, so that boto3 makes no external request.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CACHEWATCH_", "OTEL_"))
    }
    overrides = {name: str(value) for name, value in variables.items()}
    return inherited | {"AWS_EC2_METADATA_DISABLED": "true"} | overrides


def remove_progress_lines(stderr):
    """Remove the lines that a command prints only when it runs for more than a second."""
    return re.sub(r"^\w+: (\d+%, )?[\d,]+ calls\n", "", stderr, flags=re.MULTILINE)


class ServerProcess:
    def __init__(self, arguments, env, working_directory):
        self.log_path = working_directory / f"server-{time.monotonic_ns()}.log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                arguments, env=env, cwd=working_directory, stdout=log, stderr=subprocess.STDOUT
            )

    def wait_until_ready(self):
        self.url = wait_until(self._read_local_url)
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=TIMEOUT_S)
        self.http.get("/healthz")
        return self

    def _read_local_url(self):
        """Return the URL in `server.json`, or None until the server has logged its start-up."""
        output = self.log_path.read_text()
        assert self.process.poll() is None, output
        match = re.search(r"cachewatch is at \S+ \(data: (.+)\)", output)
        self.data_directory = match and Path(match[1])
        return match and json.loads((self.data_directory / "server.json").read_text())["url"]

    def get_report(self, **query):
        return self.http.get("/api/report", params=query).raise_for_status().json()

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(TIMEOUT_S)
        finally:
            self.process.kill()


class CliRunner:
    """Starts each process with the environment `env`, plus the method's `variables`."""

    def __init__(self, working_directory, python=sys.executable):
        self.working_directory = working_directory
        self.data_directory = working_directory / "data"
        self.env = make_clean_environment(CACHEWATCH_DATA=self.data_directory)
        self._command = [str(python), "-m", "cachewatch_app"]
        self._servers = []

    def run(self, *arguments, input=None, **variables):
        return subprocess.run(
            [*self._command, *map(str, arguments)],
            env=self.env | variables,
            cwd=self.working_directory,
            input=input,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )

    def run_json(self, *arguments, **variables):
        result = self.run(*arguments, "--json", **variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def spawn_server(self, *arguments, command="serve", port=0, **variables):
        command_line = [*self._command, command, "--port", str(port), *arguments]
        self._servers.append(
            ServerProcess(command_line, self.env | variables, self.working_directory)
        )
        return self._servers[-1]

    def start_server(self, *arguments, **options):
        return self.spawn_server(*arguments, **options).wait_until_ready()

    def close(self):
        for server in self._servers:
            server.stop()
