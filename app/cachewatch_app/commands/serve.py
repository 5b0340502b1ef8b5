"""The `cachewatch serve` command."""

from typing import Annotated

from typer import Option

from cachewatch_app.settings import DEFAULT_PORT, load_settings

# Lazy, because it is slow to import and `--help` imports this module.
lazy from cachewatch_app.server import lifecycle

HostOption = Annotated[
    str | None,
    Option(
        help="The address to listen on. A non-loopback address requires a token.",
        show_default="127.0.0.1",
    ),
]
PortOption = Annotated[
    int | None,
    Option(help="The port to listen on. 0 selects a free port.", show_default=str(DEFAULT_PORT)),
]
ReceiverOnlyOption = Annotated[
    bool,
    Option(
        "--receiver-only", help="With ClickHouse: only receive calls, and queue them for a server."
    ),
]


def run_command(
    host: HostOption = None, port: PortOption = None, is_receiver_only: ReceiverOnlyOption = False
) -> None:
    """Receive calls, send notifications and serve the dashboard, all on one port."""
    settings = load_settings(host=host, port=port)
    if is_receiver_only:
        lifecycle.run_receiver(settings)
    else:
        lifecycle.run_server(settings)
