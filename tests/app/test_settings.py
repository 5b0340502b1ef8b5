"""Precedence and validation of settings."""

import json
import tomllib

import pytest

from cachewatch_analysis.prices import format_price_snippet
from cachewatch_app.errors import UserError
from cachewatch_app.settings import load_settings, reveal_secret
from tests.support.calls import make_log_line


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CACHEWATCH_DATA", str(tmp_path / "data"))
    return tmp_path / "cachewatch.toml"


def test_options_override_environment_which_overrides_file(settings_file, monkeypatch):
    settings_file.write_text(
        'port = 1\nhost = "file"\nretention_days = 9\n'
        '[alerts]\nwebhook_url = "http://127.0.0.1/file"\nslack_webhook_url = "http://127.0.0.1/s"'
    )
    monkeypatch.setenv("CACHEWATCH_PORT", "2")
    monkeypatch.setenv("CACHEWATCH_HOST", "environment")
    monkeypatch.setenv("CACHEWATCH_TOKEN", "")
    monkeypatch.setenv("CACHEWATCH_WEBHOOK_URL", "http://127.0.0.1/environment")
    settings = load_settings(port=3, host=None)
    assert (settings.port, settings.host, settings.retention_days) == (3, "environment", 9)
    assert settings.token is None
    assert reveal_secret(settings.alerts.webhook_url).endswith("/environment")
    assert reveal_secret(settings.alerts.slack_webhook_url).endswith("/s")


def test_settings_file_accepts_bom_and_crlf(settings_file):
    settings_file.write_bytes(b'\xef\xbb\xbf[aliases]\r\n"prod" = "gpt-5.6"\r\n')
    assert load_settings().aliases == {"prod": "gpt-5.6"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("retention = 3", "retention: there is no such setting"),
        ('[[prices]]\nmodel = "m"\nprovider = ""\ninput = 1', "prices entry 1 provider: "),
        ('[[prices]]\nmodel = "m"\ninput = -1', "prices entry 1 input: "),
        ("port = 1\nport = 2\n", "line 2"),
        ('data = "elsewhere"', "CACHEWATCH_DATA"),
        ('[alerts]\nwebhook_url = "secret-path"', "alerts webhook_url: must be a full URL"),
    ],
)
def test_settings_error_names_file_and_key(settings_file, text, expected_message):
    settings_file.write_text(text)
    with pytest.raises(UserError) as error_info:
        load_settings()
    assert str(error_info.value).startswith(str(settings_file))
    assert expected_message in str(error_info.value)
    assert "secret-path" not in str(error_info.value)


def test_settings_error_names_invalid_variable(settings_file, monkeypatch):
    monkeypatch.setenv("CACHEWATCH_SLACK_WEBHOOK_URL", "hooks/secret-path")
    with pytest.raises(UserError, match=r"^CACHEWATCH_SLACK_WEBHOOK_URL: must be a full URL"):
        load_settings()


def test_price_snippet_prices_stored_calls(cli_runner):
    model = 'my "own" [model]'
    log_path = cli_runner.working_directory / "calls.jsonl"
    log_path.write_text(json.dumps(make_log_line(provider="vllm", model=model)))
    assert cli_runner.run("import", log_path).returncode == 0
    assert cli_runner.run_json("report")["total"]["saved_usd"] is None
    assert tomllib.loads(format_price_snippet(model))["prices"][0]["model"] == model
    (cli_runner.working_directory / "cachewatch.toml").write_text(format_price_snippet(model))
    assert cli_runner.run_json("report")["total"]["saved_usd"] == 0.02085
