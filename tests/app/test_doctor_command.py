"""The text output of `cachewatch doctor`."""

import pytest

from tests.support.calls import make_log_line
from tests.support.file_imports import encode_jsonl


@pytest.mark.parametrize(
    ("service", "expected_prefix"),
    [("shop", "Problem (service shop): "), (None, "Problem (no service name): ")],
)
def test_problem_heading_names_service_or_its_absence(cli_runner, service, expected_prefix):
    call_log = encode_jsonl(make_log_line(service=service, usage={"input_tokens": 5000})).decode()
    assert cli_runner.run("import", "-", input=call_log).returncode == 0
    assert f"\n{expected_prefix}" in cli_runner.run("doctor").stdout


def test_problem_heading_omits_service_for_global_problem(cli_runner):
    assert "\nProblem: " in cli_runner.run("doctor").stdout
