"""The Typer application. Each module in `commands` defines `run_command` or `command_group`."""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated
lazy from importlib.metadata import version

import typer

from cachewatch_app import commands
from cachewatch_app.errors import UserError
from cachewatch_ingest.errors import StoreError


def run_cli() -> None:
    try:
        _build_cli(sys.argv[1:2])(prog_name="cachewatch")
    except (UserError, StoreError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # As in `cachewatch report | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _build_cli(first_arguments: list[str]) -> typer.Typer:
    """Import only the command that `first_arguments` names, or every command for the help."""
    cli = typer.Typer(
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    module_by_command = {
        info.name.rstrip("_"): info.name for info in pkgutil.iter_modules(commands.__path__)
    }
    requested_names = [name for name in module_by_command if [name] == first_arguments]
    for name in [] if first_arguments == ["--version"] else requested_names or module_by_command:
        module = import_module(f"{commands.__name__}.{module_by_command[name]}")
        if hasattr(module, "command_group"):
            cli.add_typer(module.command_group, name=name)
        else:
            cli.command(name)(module.run_command)
    return cli


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cachewatch {version('cachewatch')}")
        raise typer.Exit


def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Watch your LLM prompt cache: what it saves, what broke it, and what that costs."""
