"""Runs the benchmarks named on the command line, or all of them, each in a separate process."""

import subprocess
import sys

BENCHMARKS = (
    "hook",
    "otlp_ingest",
    "file_import",
    "span_parsing",
    "why_speed",
    "large_inputs",
    "whatif",
    "alert_evaluation",
    "commands",
    "detection",
    "why_accuracy",
    "scale",
    "soak",
)

names = sys.argv[1:] or BENCHMARKS
if unknown_names := set(names) - set(BENCHMARKS):
    sys.exit(f"Unknown benchmark {unknown_names.pop()!r}. Choose from: {', '.join(BENCHMARKS)}")
failed_names = []
for name in names:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"bench.{name}"], check=False).returncode:
        failed_names.append(name)
sys.exit(f"Failed benchmarks: {', '.join(failed_names)}" if failed_names else 0)
