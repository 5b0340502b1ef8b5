"""The scenario of examples/README.md, with the real SDKs, llama-server and cachewatch server."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.environment import PROJECT_DIRECTORY
from tests.support.processes import TIMEOUT_S, wait_until

EXAMPLES_DIRECTORY = PROJECT_DIRECTORY / "examples"
GET_PLOTTED_RATIOS_JS = """() => {
    const trace = document.querySelector(".js-plotly-plot")?._fullData?.[0];
    return trace && Array.from(trace.y).filter(Number.isFinite);
}"""


class AlertPrinter:
    """Reads the output of a running examples/alert_printer.py."""

    def __init__(self, output_path):
        self._output_path = output_path
        self.url = wait_until(lambda: re.search(r"(http\S+)\n", output_path.read_text()))[1]

    def read_payloads(self, path):
        """Return the JSON bodies that were posted to the URL path `path`."""
        lines = self._output_path.read_text().split("\n")[:-1]
        return [json.loads(line.removeprefix(path)) for line in lines if line.startswith(path)]


@pytest.fixture
def alert_printer(tmp_path):
    output_path = tmp_path / "alert_printer.out"
    with output_path.open("wb") as file:
        command = [sys.executable, EXAMPLES_DIRECTORY / "alert_printer.py", "--port", "0"]
        process = subprocess.Popen(command, stdout=file)
    try:
        yield AlertPrinter(output_path)
    finally:
        process.kill()
        process.wait()


def test_timestamp_in_prompt_fires_one_alert_and_reworded_prompt_fires_none(
    cli_runner, llama_server, alert_printer, browser
):
    server = cli_runner.start_server(
        CACHEWATCH_CONFIG=str(EXAMPLES_DIRECTORY / "cachewatch.toml"),
        CACHEWATCH_SLACK_WEBHOOK_URL=f"{alert_printer.url}/slack",
        CACHEWATCH_WEBHOOK_URL=f"{alert_printer.url}/webhook",
    )

    def run_app(version, call_count):
        """Run the app, check the stored totals against its SDKs' usage, return the hit ratio."""
        command = [sys.executable, EXAMPLES_DIRECTORY / "support_app.py", version]
        output = subprocess.check_output(
            [*command, "--calls", str(call_count), "--llama-url", llama_server],
            env=cli_runner.env,
            text=True,
            timeout=2 * TIMEOUT_S,
        )
        wait_until(lambda: server.get_report(version=version)["total"]["calls"] >= call_count)
        total = server.get_report(version=version, feature="support-reply")["total"]
        assert [int(digits) for digits in re.findall(r"\d+", output)] == [
            total["calls"],
            total["uncached_tokens"] + total["cache_read_tokens"] + total["cache_write_tokens"],
            total["cache_read_tokens"],
            total["output_tokens"],
        ]
        return total["hit_ratio"]

    assert run_app("1", 30) > 0.9
    assert run_app("2", 15) < 0.1
    (slack_payload,) = wait_until(lambda: alert_printer.read_payloads("/slack"))
    (webhook_payload,) = wait_until(lambda: alert_printer.read_payloads("/webhook"))
    assert "support-reply" in slack_payload["text"]
    assert "Release 2" in slack_payload["text"]
    (alert,) = webhook_payload["data"]["alerts"]
    assert (alert["kind"], alert["feature"], alert["version"]) == ("drop", "support-reply", "2")
    assert alert["ratio_before"] > 0.9 > 0.1 > alert["ratio_after"]
    assert alert["lost_usd_per_day"] > 0
    assert alert["url"].startswith(server.url)

    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_S * 1000)
        page.goto(alert["url"])
        page.get_by_text("support-reply").first.wait_for()
        page.goto(server.url)
        ratios = page.wait_for_function(GET_PLOTTED_RATIOS_JS).json_value()
        assert max(ratios[: len(ratios) // 2 + 1]) > 0.85 > 0.1 > ratios[-1]

    assert run_app("3", 30) > 0.9
    wait_until(
        lambda: (
            alert_printer.read_payloads("/slack")[1:]
            and alert_printer.read_payloads("/webhook")[1:]
        )
    )
    # `replay` evaluates all calls of version 3 synchronously, so no late alert can be missed.
    for history in (cli_runner.run_json("alerts", "replay"), cli_runner.run_json("alerts", "list")):
        assert [(alert["kind"], alert["version"]) for alert in history["alerts"]] == [("drop", "2")]
    event_types = [payload["type"] for payload in alert_printer.read_payloads("/webhook")]
    assert event_types == ["alert.fired", "alert.resolved"]
    (_, resolved_payload) = alert_printer.read_payloads("/slack")
    assert resolved_payload["text"].startswith("Recovered")
