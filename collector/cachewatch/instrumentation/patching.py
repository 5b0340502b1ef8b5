"""Post-import hooks and function wrapping.

wrapt provides both, but importing it exceeds the time budget of `instrument()`.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Final

from cachewatch.internal_errors import suppress_internal_errors

type _ImportHook = Callable[[ModuleType], None]


class _ImportHookFinder:
    def __init__(self) -> None:
        self.hook_by_module: dict[str, _ImportHook] = {}
        self._names_in_progress: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hook_by_module or name in self._names_in_progress:
            return None
        self._names_in_progress.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._names_in_progress.discard(name)
        if spec is not None and spec.loader is not None:
            loader: Any = _ImportHookLoader(spec.loader, self.hook_by_module[name])
            spec.loader = loader
        return spec


class _ImportHookLoader:
    def __init__(self, loader: Any, hook: _ImportHook) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__loader__ is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._hook(module)


_finder: Final = _ImportHookFinder()


@suppress_internal_errors
def register_import_hook(name: str, hook: _ImportHook) -> None:
    """Call `hook` with the module `name` after its import, or now if it is already imported."""
    if name in sys.modules:
        hook(import_module(name))  # Blocks while another thread is still importing the module.
        return
    _finder.hook_by_module[name] = suppress_internal_errors(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap_function(
    owner: object, name: str, make_wrapper: Callable[[Any], Callable[..., Any]]
) -> None:
    """Replace `owner.name` with `make_wrapper(original)`, if this library version defines it."""
    original = getattr(owner, name, None)
    if original is not None:
        setattr(owner, name, functools.wraps(original)(make_wrapper(original)))
