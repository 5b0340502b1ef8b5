"""Operations: the functions that commands execute in the process that has the store open.

An operation takes an `AppContext` and one request, and is defined in a module of this package. Its
annotations must be types that msgspec can encode. It may be retried, so it must be idempotent.
"""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any, Final, get_type_hints

from cachewatch_app.app_context import AppContext

# Part of each operation's name. Increment it when a request or result type changes: msgspec ignores
# unknown keys, so another version would otherwise drop a filter or a field without an error.
_PROTOCOL_PREFIX: Final = "v2."
VERSION_MISMATCH_MESSAGE: Final = (
    "The server and this command are different versions of cachewatch. "
    "Install the same version for both, and restart `cachewatch serve`."
)


class Operation[Request, Result]:
    def __init__(self, function: Callable[[AppContext, Request], Result]) -> None:
        self.function = function
        module_name = function.__module__.rpartition(".")[2]
        self.name = f"{_PROTOCOL_PREFIX}{module_name}.{function.__name__}"

    # Resolved on first use, because evaluating an annotation triggers its lazy import.
    @cached_property
    def request_type(self) -> Any:
        _, request_type, _ = get_type_hints(self.function).values()
        return request_type

    @cached_property
    def result_type(self) -> Any:
        return get_type_hints(self.function)["return"]


def operation[Request, Result](
    function: Callable[[AppContext, Request], Result],
) -> Operation[Request, Result]:
    return Operation(function)


def find_operation(name: str) -> Operation[Any, Any] | None:
    module_name, _, function_name = name.removeprefix(_PROTOCOL_PREFIX).partition(".")
    try:
        candidate = getattr(import_module(f"{__name__}.{module_name}"), function_name, None)
    except ModuleNotFoundError:
        return None
    return candidate if isinstance(candidate, Operation) and candidate.name == name else None
