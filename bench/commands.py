"""Start-up time of the demo, and the wall time of each command on the demo's week of calls."""

import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

from cachewatch.call import get_now_us
from cachewatch_app.demo.traffic import simulate_calls
from cachewatch_ingest.store import CallStore
from tests.support.calls import make_regression_log
from tests.support.destinations import WebhookMock
from tests.support.measurement import measure_wall_time_s
from tests.support.processes import CliRunner, wait_until

REPEAT_COUNT = 3
COMMANDS = (
    "--help",
    "report",
    "why",
    "doctor",
    "whatif",
    "compare v41 v42",
    "alerts list",
    "alerts replay",
    "export calls.jsonl",
    "import calls.jsonl",
    "diff request.json request.json",
    "alerts test",
    "alerts mute --all",
    "alerts unmute --all",
)


def time_command_s(cli_runner: CliRunner, command: str, **variables: str) -> float:
    def run_command() -> None:
        result = cli_runner.run(*command.split(), **variables)
        has_findings = result.returncode == 1 and command.startswith(("compare", "doctor"))
        assert result.returncode == 0 or has_findings, result.stderr

    return measure_wall_time_s(run_command)


def time_commands(cli_runner: CliRunner, run_name: str) -> dict[str, float]:
    """Return each command's best time. `alerts accept` and `backup` cannot repeat, so run once."""
    time_s_by_command = {
        command: min(time_command_s(cli_runner, command) for _ in range(REPEAT_COUNT))
        for command in COMMANDS
    }
    call_log = make_regression_log(get_now_us(), service=run_name)
    cli_runner.run("import", "-", input=call_log).check_returncode()
    (alert,) = wait_until(
        lambda: cli_runner.run_json("alerts", "list", "--service", run_name)["alerts"]
    )
    time_s_by_command["alerts accept"] = time_command_s(cli_runner, f"alerts accept {alert['id']}")
    time_s_by_command["backup"] = time_command_s(cli_runner, f"backup {run_name}")
    return time_s_by_command


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(CliRunner(Path(directory))) as cli_runner,
        WebhookMock() as webhook,
    ):
        start_s = time.perf_counter()
        demo = cli_runner.start_server("--no-browser", command="demo")
        demo.http.get("/").raise_for_status()
        print(f"The demo is ready in {time.perf_counter() - start_s:.1f} s")
        demo.stop()

        request = {"model": "gpt-5", "messages": [{"role": "user", "content": "word " * 20_000}]}
        (cli_runner.working_directory / "request.json").write_text(json.dumps(request))
        with closing(CallStore.open(cli_runner.data_directory)) as store:
            call_count = store.add_calls(list(simulate_calls(get_now_us()))).new_call_count
        cli_runner.env |= {
            "CACHEWATCH_WEBHOOK_URL": webhook.url,
            "CACHEWATCH_WEBHOOK_SECRET": webhook.secret,
        }
        local_times_s = time_commands(cli_runner, "local")
        server = cli_runner.start_server()
        server_times_s = time_commands(cli_runner, "server")
        server.stop()
        print(f"{f'Seconds, {call_count:,} calls':32}{'no server':>10}{'with a server':>15}")
        for command, local_s in local_times_s.items():
            print(f"{command:32}{local_s:10.2f}{server_times_s[command]:15.2f}")
        database_url = f"chdb://{cli_runner.working_directory / 'chdb'}"
        move_s = time_command_s(cli_runner, "move", CACHEWATCH_DATABASE_URL=database_url)
        print(f"{'move':32}{move_s:10.2f}")


if __name__ == "__main__":
    main()
