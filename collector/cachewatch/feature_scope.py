"""`feature()`, which sets the feature and conversation labels of the calls in its scope."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from typing import Any, Final, Self, cast

from msgspec import Struct


class FeatureLabels(Struct, gc=False):
    feature: str | None = None
    conversation: str | None = None
    prompt_hash: str | None = None
    is_inferred: bool = False  # `feature` is the name of the calling function.


class FeatureScope:
    """A context manager and decorator. It is stateless, so threads and tasks may share one."""

    __slots__ = ("conversation", "name")

    def __init__(self, name: str | None, conversation: str | None) -> None:
        self.name = name
        self.conversation = conversation

    def __enter__(self) -> Self:
        _scope_stack.set((*_scope_stack.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        # Generators exit their scopes out of order and in other contexts, where `ContextVar.reset`
        # fails.
        stack = _scope_stack.get()
        for index in range(len(stack) - 1, -1, -1):
            if stack[index] is self:
                _scope_stack.set(stack[:index] + stack[index + 1 :])
                return

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        def call_in_scope(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def await_in_scope(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any]
        if inspect.isasyncgenfunction(function):
            wrapper = _wrap_async_generator_function(function, (self,))
        elif inspect.isgeneratorfunction(function):
            wrapper = _wrap_generator_function(function, (self,))
        else:
            wrapper = await_in_scope if inspect.iscoroutinefunction(function) else call_in_scope
        return cast(Function, functools.wraps(function)(wrapper))


type _ScopeStack = tuple[FeatureScope, ...]
_scope_stack: Final[ContextVar[_ScopeStack]] = ContextVar("cachewatch_features", default=())


def feature(name: str | None = None, conversation: object = None) -> FeatureScope:
    """Label the calls in a block or function. Omitted labels are inherited from the outer scope."""
    if callable(name):
        raise TypeError('feature() requires a name, as in @cachewatch.feature("support-reply")')
    return FeatureScope(to_optional_text(name), to_optional_text(conversation))


def to_optional_text(value: object) -> str | None:
    if value is None:
        return None
    # str() of a string enum member returns "Class.MEMBER" instead of its value.
    return (str.__str__(value) if isinstance(value, str) else str(value)) or None


def get_current_feature_labels() -> FeatureLabels:
    labels = FeatureLabels()
    for scope in _scope_stack.get():
        labels.feature = scope.name or labels.feature
        labels.conversation = scope.conversation or labels.conversation
    return labels


def bind_feature_scopes(stream: Any) -> Any:
    """Bind the current scopes to `stream`, a generator that sends its request when first read."""
    if stack := _scope_stack.get():
        if inspect.isgenerator(stream):
            return _wrap_generator_function(lambda: stream, stack)()
        if inspect.isasyncgen(stream):
            return _wrap_async_generator_function(lambda: stream, stack)()
    return stream


class _GeneratorScopeStack:
    """Swaps in a generator's scopes while it runs, so that they never apply to its consumer."""

    def __init__(self, added_scopes: _ScopeStack) -> None:
        self._inactive_stack = _scope_stack.get() + added_scopes

    def __enter__(self) -> None:
        active_stack = _scope_stack.get()
        _scope_stack.set(self._inactive_stack)
        self._inactive_stack = active_stack

    def __exit__(self, *_: object) -> None:
        self.__enter__()


def _wrap_generator_function(
    function: Callable[..., Generator[Any, Any, Any]], added_scopes: _ScopeStack
) -> Callable[..., Generator[Any, Any, Any]]:
    def iterate_in_scope(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator, generator_scopes = function(*args, **kwargs), _GeneratorScopeStack(added_scopes)
        resume_generator: Callable[[Any], Any] = generator.send
        value: Any = None
        while True:
            try:
                with generator_scopes:
                    item = resume_generator(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume_generator, value = generator.send, (yield item)
            except BaseException as error:
                resume_generator, value = generator.throw, error

    return iterate_in_scope


def _wrap_async_generator_function(
    function: Callable[..., AsyncGenerator[Any, Any]], added_scopes: _ScopeStack
) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def iterate_in_scope(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, generator_scopes = function(*args, **kwargs), _GeneratorScopeStack(added_scopes)
        resume_generator: Callable[[Any], Any] = generator.asend
        value: Any = None
        while True:
            try:
                with generator_scopes:
                    item = await resume_generator(value)
            except StopAsyncIteration:
                return
            try:
                resume_generator, value = generator.asend, (yield item)
            except BaseException as error:
                resume_generator, value = generator.athrow, error

    return iterate_in_scope
