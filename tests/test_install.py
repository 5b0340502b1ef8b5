"""Installation outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.environment import PROJECT_DIRECTORY, require_dependency
from tests.support.mock_provider import MockProvider
from tests.support.processes import CliRunner

APP_SCRIPT = """
import sys
import anthropic, cachewatch

cachewatch.instrument(service="shop", version="v1")
client = anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy")
for _ in range(3):
    with cachewatch.feature("reply"):
        message = {"role": "user", "content": "Hello"}
        client.messages.create(model="claude-sonnet-4-5", max_tokens=9, messages=[message])
"""


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def create_venv(venv_directory, *requirements):
    """Create a virtual environment with `requirements`, and return its `bin` directory."""
    constraints_path = PROJECT_DIRECTORY / "constraints.txt"
    run_uv("venv", "--python", sys.executable, venv_directory)
    run_uv("pip", "install", "--python", venv_directory, "-c", constraints_path, *requirements)
    return venv_directory / "bin"


def build_wheel_url(output_directory):
    options = ("--wheel", "--python", sys.executable, "--out-dir", output_directory)
    run_uv("build", *options, PROJECT_DIRECTORY)
    return next(output_directory.glob("*.whl")).as_uri()


def get_git_url():
    require_dependency(
        shutil.which("git") and (PROJECT_DIRECTORY / ".git").exists(),
        "git is not on PATH, or the project directory is not a git checkout",
    )
    return f"git+{PROJECT_DIRECTORY.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_base_install_records_calls_and_server_extra_reports_them(tmp_path, source):
    url = build_wheel_url(tmp_path) if source == "wheel" else get_git_url()
    hook_bin = create_venv(tmp_path / "hook", f"cachewatch @ {url}", "anthropic")
    package_names = {path.name for path in hook_bin.parent.glob("lib/*/site-packages/*")}
    assert "cachewatch" in package_names
    assert package_names.isdisjoint(
        {"duckdb", "streamlit", "pandas", "pyarrow", "numpy", "time_machine"}
    )
    result = subprocess.run([hook_bin / "cachewatch", "report"], capture_output=True, text=True)
    assert (result.returncode, "[server]" in result.stderr) == (2, True)

    server_bin = create_venv(tmp_path / "server", f"cachewatch[server] @ {url}")
    with (
        closing(CliRunner(tmp_path, server_bin / "python")) as cli_runner,
        MockProvider() as provider,
    ):
        command = [hook_bin / "python", "-c", APP_SCRIPT, provider.url]
        subprocess.run(command, env=cli_runner.env, cwd=tmp_path, check=True)
        (row,) = cli_runner.run_json("report")["rows"]
        assert (row["feature"], row["calls"], row["saved_usd"]) == ("reply", 3, 0.06255)
        if source == "wheel":  # Both sources install the same files, and this check is slow.
            assert cli_runner.start_server().http.get("/").is_success
