"""Runs instrumented apps as subprocesses, and reads the records in their spool."""

import subprocess
import sys
import textwrap

from cachewatch.spool_format import decode_records
from cachewatch_ingest.deduplication import group_duplicates, merge_duplicates
from tests.support.processes import TIMEOUT_S, make_clean_environment

SECRET = "The vault code is swordfish."
MESSAGES = [{"role": "user", "content": SECRET}]
EXPECTED_TOKEN_COUNTS = (1000, 8000, 1000, 50)

# `record_calls` imports no SDK, which keeps the scripts fast.
SCRIPT_PRELUDE = """
import os, sys, time
import cachewatch

def record_calls(call_count=1, request=None):
    for _ in range(call_count):
        usage = {"input_tokens": 1000, "cache_read_input_tokens": 8000, "output_tokens": 50}
        cachewatch.record({"model": "claude-sonnet-4-5", "usage": usage}, request)
"""


def get_recorded_token_counts(call):
    return call.uncached_tokens, call.cache_read_tokens, call.cache_write_tokens, call.output_tokens


def read_spool_bytes(data_directory):
    return b"".join(path.read_bytes() for path in sorted(data_directory.glob("spool/*.*")))


def merge_duplicate_calls(calls):
    return sorted(map(merge_duplicates, group_duplicates(calls)), key=lambda call: call.start_us)


def read_spooled_calls(data_directory):
    return merge_duplicate_calls(decode_records(read_spool_bytes(data_directory)).calls)


class InstrumentedApp:
    def __init__(self, working_directory):
        self.working_directory = working_directory
        self.data_directory = working_directory / "data"
        self._processes = []

    def write_script(self, code, name="shop"):
        script_path = self.working_directory / f"{name}.py"
        script_path.write_text(SCRIPT_PRELUDE + textwrap.dedent(code))
        return script_path

    def start_process(self, *command, **variables):
        process = subprocess.Popen(
            command,
            env=make_clean_environment(**{"CACHEWATCH_DATA": self.data_directory} | variables),
            cwd=self.working_directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._processes.append(process)
        return process

    def start_script(self, code, **variables):
        return self.start_process(sys.executable, self.write_script(code), **variables)

    def run_script(self, code, **variables):
        """Run `code`, assert that it exits with status 0, and return its stdout and stderr."""
        return wait_for_success(self.start_script(code, **variables))

    def read_calls(self):
        return read_spooled_calls(self.data_directory)

    def read_dropped_calls(self):
        return decode_records(read_spool_bytes(self.data_directory)).dropped_calls

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()


def wait_for_success(process):
    stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 0, stderr
    return stdout, stderr
