"""CPU overhead of the hook, compared with two OpenTelemetry instrumentations.

Each variant is a process, paired with an uninstrumented one in the same virtual environment. The
two alternate short rounds of calls, so that system noise affects both equally. Heap layout also
affects a process's CPU time, so each result is the median of several pairs. cachewatch fingerprints
each call and posts it to a real server; the peers' spans are discarded without being encoded.
"""

import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from bench.peer_environments import prepare_peer_interpreter
from tests.support.processes import CliRunner

PAIR_COUNT = 5
ROUND_COUNT = 20
CALLS_PER_ROUND = 50
SDK_NAMES = ("anthropic", "openai")
APP_SCRIPT_PATH = Path(__file__).with_name("hook_app.py")
REQUIREMENTS_BY_PEER = {
    "official": [
        "opentelemetry-instrumentation-genai-anthropic==1.3b0",
        "opentelemetry-instrumentation-genai-openai==1.3b0",
    ],
    "openllmetry": [
        "opentelemetry-instrumentation-anthropic==0.64.2",
        "opentelemetry-instrumentation-openai==0.64.2",
    ],
}
STARTUP_SCRIPT = """
import time, opentelemetry.sdk.trace
{setup_code}
start_s = time.process_time()
import cachewatch
cachewatch.instrument()
print(time.process_time() - start_s)
"""
SET_TRACER_PROVIDER_CODE = (
    "opentelemetry.trace.set_tracer_provider(opentelemetry.sdk.trace.TracerProvider())"
)


class CallOverhead(NamedTuple):
    """The CPU time that instrumentation adds to one call."""

    caller_thread_us: float
    all_threads_us: float


class BenchmarkAppProcess:
    """A `hook_app.py` process that has completed one warm-up round."""

    def __init__(self, python, variant, sdk, env):
        self.process = subprocess.Popen(
            [python, "-P", APP_SCRIPT_PATH, variant, sdk],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.request_measurement(CALLS_PER_ROUND)
        self.warmup_cpu_s = self.request_measurement("")
        self.caller_times_s = []

    def request_measurement(self, line):
        print(line, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def finish_measurement(self):
        """Stop the process, and return its CPU seconds per call, summed over all threads."""
        cpu_s = self.request_measurement("") - self.warmup_cpu_s
        self.process.communicate()
        return cpu_s / (ROUND_COUNT * CALLS_PER_ROUND)


def measure_overhead(python, variant, sdk, env):
    baseline_app = BenchmarkAppProcess(python, "uninstrumented", sdk, env)
    instrumented_app = BenchmarkAppProcess(python, variant, sdk, env)
    for _ in range(ROUND_COUNT):
        for app in (baseline_app, instrumented_app):
            app.caller_times_s.append(app.request_measurement(CALLS_PER_ROUND))
    caller_thread_s = statistics.median(
        instrumented_s - baseline_s
        for instrumented_s, baseline_s in zip(
            instrumented_app.caller_times_s, baseline_app.caller_times_s, strict=True
        )
    )
    all_threads_s = instrumented_app.finish_measurement() - baseline_app.finish_measurement()
    return CallOverhead(caller_thread_s * 1e6, all_threads_s * 1e6)


def measure_median_overheads(python_by_variant, sdk, env):
    """Return each variant's median `CallOverhead`. The variants' runs are interleaved."""
    samples_by_variant = {variant: [] for variant in python_by_variant}
    for seed in range(PAIR_COUNT):
        seeded_env = env | {"PYTHONHASHSEED": str(seed)}
        for variant, python in python_by_variant.items():
            samples_by_variant[variant].append(measure_overhead(python, variant, sdk, seeded_env))
    return [
        CallOverhead(*map(statistics.median, zip(*samples, strict=True)))
        for samples in samples_by_variant.values()
    ]


def measure_startup_ms(setup_code, env):
    command = [sys.executable, "-c", STARTUP_SCRIPT.format(setup_code=setup_code)]
    return statistics.median(
        float(subprocess.check_output(command, env=env)) * 1000 for _ in range(5)
    )


def print_comparison(title, hook_us, peer_name, peer_us, target_ratio):
    print(
        f"{title}: {hook_us:.0f} µs; {peer_name}: {peer_us:.0f} µs; "
        f"ratio {hook_us / peer_us:.2f} (target {target_ratio:.2f})"
    )


def main():
    sdk_requirements = [f"{sdk}=={version(sdk)}" for sdk in SDK_NAMES]
    python_by_variant = {"cachewatch": sys.executable} | {
        peer: prepare_peer_interpreter(
            f"hook-{peer}", *requirements, *sdk_requirements, "opentelemetry-sdk", "httpx"
        )
        for peer, requirements in REQUIREMENTS_BY_PEER.items()
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(CliRunner(Path(directory))) as cli_runner,
    ):
        server = cli_runner.start_server()
        env = cli_runner.env | {"CACHEWATCH_ENDPOINT": server.url, "TRACELOOP_TELEMETRY": "false"}
        for sdk in SDK_NAMES:
            hook, official, openllmetry = measure_median_overheads(python_by_variant, sdk, env)
            print_comparison(
                f"{sdk}, on the caller's thread",
                hook.caller_thread_us,
                "official, content off",
                official.caller_thread_us,
                target_ratio=0.5,
            )
            print_comparison(
                f"{sdk}, all CPU",
                hook.all_threads_us,
                "OpenLLMetry, content on",
                openllmetry.all_threads_us,
                target_ratio=0.33,
            )
        expected_call_count = len(SDK_NAMES) * PAIR_COUNT * (ROUND_COUNT + 1) * CALLS_PER_ROUND
        assert server.get_report()["total"]["calls"] == expected_call_count
        startup_ms = measure_startup_ms("", env)
        startup_with_provider_ms = measure_startup_ms(SET_TRACER_PROVIDER_CODE, env)
        print(
            f"import and instrument(), after opentelemetry.sdk.trace: {startup_ms:.0f} ms; "
            f"with a tracer provider set: {startup_with_provider_ms:.0f} ms (target 50)"
        )


if __name__ == "__main__":
    main()
