"""The `cachewatch demo` command."""

import sys
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Option

from cachewatch.call import get_now_us
from cachewatch_app.app_context import AppContext
from cachewatch_app.commands.serve import HostOption, PortOption
from cachewatch_app.settings import DEFAULT_PORT, AppSettings

# Lazy, because these are slow to import and `--help` imports this module.
lazy from cachewatch_analysis import misses
lazy from cachewatch_app.demo.traffic import simulate_calls
lazy from cachewatch_app.server.lifecycle import run_server


def run_command(
    host: HostOption = None,
    port: PortOption = None,
    should_open_browser: Annotated[
        bool, Option("--browser/--no-browser", help="Open the dashboard when run in a terminal.")
    ] = True,
) -> None:
    """Serve the dashboard with a week of simulated traffic, separate from your own data."""
    with tempfile.TemporaryDirectory(prefix="cachewatch-demo-") as data_directory:
        # Ignore the environment and cachewatch.toml, which configure real data and destinations.
        settings = AppSettings.model_construct(data=Path(data_directory))
        settings.host = host or settings.host
        settings.port = DEFAULT_PORT if port is None else port
        run_server(
            settings,
            populate_store=_populate_store,
            on_ready=_open_browser if should_open_browser else None,
        )


def _populate_store(app_context: AppContext) -> None:
    print(
        "Simulating a week of traffic. No real data is used and no notifications are sent.",
        flush=True,
    )
    app_context.store.add_calls(list(simulate_calls(get_now_us())))
    misses.refresh_classifications(app_context.analysis_context)
    app_context.alert_service.wait_until_evaluated()


def _open_browser(url: str) -> None:
    if sys.stdout.isatty():
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
