"""The `--json` option and the filter options that the query commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Final

from typer import Option

from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis.filtering import CallFilter
from cachewatch_app.errors import UserError
from cachewatch_ingest.timestamps import parse_time_us

JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
ALL_CALLS: Final = CallFilter()


def _build_option(name: str, value_type: object, help_text: str) -> Parameter:
    annotation = Annotated[value_type, Option(help=help_text)]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_FILTER_OPTIONS: Final = (
    _build_option(
        "since",
        str | None,
        "Start of the time range: ISO 8601 (UTC unless it has an offset), or 24h, 7d.",
    ),
    _build_option("until", str | None, "End of the time range, exclusive."),
    *(
        _build_option(label, list[str] | None, f"Only this {label}. Repeatable.")
        for label in FILTER_LABELS
    ),
)


def add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the `call_filter` parameter of `command` to Typer as `_FILTER_OPTIONS`."""

    @wraps(command)
    def run_with_filter(**arguments: Any) -> None:
        call_filter = build_call_filter(
            **{option.name: arguments.pop(option.name) for option in _FILTER_OPTIONS}
        )
        command(**arguments, call_filter=call_filter)

    command_parameters = signature(command).parameters.values()
    parameters = [parameter for parameter in command_parameters if parameter.name != "call_filter"]
    parameters += _FILTER_OPTIONS
    vars(run_with_filter)["__signature__"] = Signature(parameters)
    run_with_filter.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return run_with_filter


def build_call_filter(
    since: str | None, until: str | None, **labels: list[str] | None
) -> CallFilter:
    since_us, until_us = _parse_time_option("since", since), _parse_time_option("until", until)
    if since_us is not None and until_us is not None and since_us > until_us:
        raise UserError("since is later than until")
    call_filter = CallFilter(since_us=since_us, until_us=until_us)
    return call_filter.with_labels(**{name: values or () for name, values in labels.items()})


def _parse_time_option(name: str, text: str | None) -> int | None:
    try:
        return parse_time_us(text) if text else None
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
