"""Measurements of time, memory and disk usage. The process functions read Linux's /proc."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def list_child_pids(parent_pid: int) -> list[int]:
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if _read_status_field(pid, "PPid") == parent_pid]


def measure_memory_mb(parent_pid: int, field: str = "VmRSS") -> float:
    """Sum the resident memory of a process and its children. `field="VmHWM"` sums their peaks."""
    pids = (parent_pid, *list_child_pids(parent_pid))
    return sum(_read_status_field(pid, field) for pid in pids) / 1024


def _read_status_field(pid: int, field: str) -> int:
    """Return the value of `field` in /proc/`pid`/status, or 0 if the process has exited."""
    with suppress(OSError):
        if match := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1])
    return 0


def measure_directory_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def measure_wall_time_s(operation: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    operation()
    return time.perf_counter() - start_s


def measure_cpu_time_s(operation: Callable[[], object]) -> float:
    start_s = time.process_time()
    operation()
    return time.process_time() - start_s
