"""The `cachewatch` entry point. It is installed even when the `server` extra is not."""

import atexit
import gc
import os
import sys
from importlib.util import find_spec
from typing import Final

# Lazy, because it needs the `server` extra.
lazy from cachewatch_app.cli import run_cli

# Imports and batches of calls allocate many objects, but few reference cycles.
_GC_THRESHOLD: Final = 50_000


def main() -> None:
    if not all(find_spec(name) for name in ("duckdb", "genai_prices", "streamlit", "typer")):
        print(
            "The cachewatch commands need the server extra. Reinstall cachewatch from the same "
            'source with [server] added. In a checkout: pip install ".[server]"',
            file=sys.stderr,
        )
        sys.exit(2)
    os.umask(0o077)  # Only the umask restricts the mode of DuckDB's log and spill files.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # Skips the traversal of every imported module at exit.
    # numpy would start a spinning thread per core on import, and nothing here uses BLAS.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    run_cli()
