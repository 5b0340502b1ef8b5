"""Infers a call's labels from `feature()`, then enclosing spans, then the calling function."""

import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from types import FrameType
from typing import Any, Final

from opentelemetry import baggage, context, trace

from cachewatch.feature_scope import FeatureLabels, get_current_feature_labels, to_optional_text
from cachewatch.internal_errors import suppress_internal_errors

_AGENT_NAME_ATTRIBUTE: Final = "gen_ai.agent.name"
_MAX_OPEN_SPANS: Final = 50_000  # Bounds memory if the app never ends its spans.
_MAX_DEPTH: Final = 32

_LIBRARY_PACKAGES: Final = frozenset(
    """cachewatch opentelemetry openinference openlit logfire langfuse langsmith traceloop ddtrace
    sentry_sdk wrapt anthropic openai groq google boto3 botocore httpx httpx2 litellm langchain
    langgraph pydantic_ai pydantic_graph pydantic llama_index instructor dspy crewai agents haystack
    tenacity backoff anyio trio sniffio gevent greenlet starlette fastapi flask django asgiref
    werkzeug uvicorn gunicorn celery click typer pluggy _pytest pytest""".split()  # noqa: SIM905
)
_STDLIB_DIRECTORY: Final = os.path.dirname(os.__file__)  # noqa: PTH120


class OpenSpanRegistry:
    """The app's unfinished spans, each with the `feature()` labels active at its start."""

    def __init__(self) -> None:
        self._entry_by_span_id: OrderedDict[int, tuple[weakref.ref[Any], FeatureLabels]] = (
            OrderedDict()
        )

    def add_span(self, span: Any) -> None:
        self._entry_by_span_id[span.context.span_id] = (
            weakref.ref(span),
            get_current_feature_labels(),
        )
        if len(self._entry_by_span_id) > _MAX_OPEN_SPANS:
            self._entry_by_span_id.popitem(last=False)

    def pop_labels(self, span: Any) -> FeatureLabels:
        entry = self._entry_by_span_id.pop(span.context.span_id, None)
        return entry[1] if entry else FeatureLabels()

    def fill_labels(self, labels: FeatureLabels, span: Any) -> None:
        """Set the missing fields of `labels` from `span`, and then from its ancestors."""
        for _ in range(_MAX_DEPTH):
            if attributes := getattr(span, "attributes", None):
                get_attribute = attributes.get
                labels.feature = labels.feature or to_optional_text(
                    get_attribute("cachewatch.feature")
                    or get_attribute("gen_ai.prompt.name")
                    or get_attribute(_AGENT_NAME_ATTRIBUTE)
                )
                labels.conversation = labels.conversation or to_optional_text(
                    get_attribute("gen_ai.conversation.id")
                )
                labels.prompt_hash = labels.prompt_hash or to_optional_text(
                    get_attribute("cachewatch.prompt_hash")
                )
            parent = getattr(span, "parent", None)
            entry = self._entry_by_span_id.get(parent.span_id) if parent else None
            if entry is None:
                return
            span = entry[0]()


open_span_registry: Final = OpenSpanRegistry()


@suppress_internal_errors
def infer_feature_labels() -> FeatureLabels:
    labels = get_current_feature_labels()
    if otel_context := context.get_current():
        open_span_registry.fill_labels(labels, trace.get_current_span(otel_context))
        labels.feature = labels.feature or to_optional_text(
            baggage.get_baggage(_AGENT_NAME_ATTRIBUTE, otel_context)
        )
    if labels.feature is None:
        labels.feature, labels.is_inferred = _find_calling_function_name(), True
    return labels


def get_current_trace_key() -> int | None:
    """Return the low 63 bits of the current trace id, or None outside a trace."""
    if not (otel_context := context.get_current()):
        return None
    return trace.get_current_span(otel_context).get_span_context().trace_id & (2**63 - 1) or None


def _find_calling_function_name() -> str | None:
    """Return the name of the innermost calling function in the app's source.

    If there is none, the app is an installed package: use the innermost function in an installed
    package that is not in `_LIBRARY_PACKAGES`.
    """
    installed_name = None
    for frame in _iter_caller_frames():
        code = frame.f_code
        origin = _classify_code_origin(code.co_filename, frame.f_globals.get("__name__"))
        if origin == "library":
            continue
        if code.co_name == "<module>":
            return installed_name or PurePath(code.co_filename).stem.strip("<>")
        if code.co_name.startswith("<"):  # A lambda or a comprehension.
            continue
        name = code.co_qualname.rpartition("<locals>.")[2]
        if origin == "app":
            return name
        installed_name = installed_name or name
    return installed_name


@lru_cache(maxsize=4096)
def _classify_code_origin(filename: str, module: str | None) -> str:
    package = (module or "").partition(".")[0]
    if package in _LIBRARY_PACKAGES:
        return "library"
    if "site-packages" in filename or "dist-packages" in filename:
        return "library" if package.partition("_")[0] in _LIBRARY_PACKAGES else "installed"
    return "library" if filename.startswith((_STDLIB_DIRECTORY, "<frozen")) else "app"


def _iter_caller_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # A task's stack ends at the event loop, but its logical caller is the awaiting coroutine.
        if frame.f_code.co_name == "_run" and frame.f_globals.get("__name__") == "asyncio.events":
            yield from _iter_awaiting_frames()
        yield frame
        frame = frame.f_back


def _iter_awaiting_frames() -> Iterator[FrameType]:
    # `asyncio.capture_call_graph` is slower, and misses a task awaited through a done callback.
    future = sys.modules["asyncio"].current_task()
    for _ in range(_MAX_DEPTH):
        future = _find_awaiting_future(future)
        if future is None:
            return
        frames = []
        coroutine = future.get_coro() if hasattr(future, "get_coro") else None
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append(frame)
            coroutine = getattr(coroutine, "cr_await", None)
        yield from reversed(frames)


def _find_awaiting_future(future: Any) -> Any:
    """Return the task or future that waits for `future` through await, gather or a task group."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        owner = getattr(callback, "__self__", None)
        candidates = [getattr(owner, "_parent_task", owner), *getattr(callback, "args", ())]
        for cell in getattr(callback, "__closure__", None) or ():
            with suppress(ValueError):  # The closure variable is unbound.
                candidates.append(cell.cell_contents)
        for candidate in candidates:
            if cancel_scope := getattr(candidate, "cancel_scope", None):  # An anyio task group.
                candidate = getattr(cancel_scope, "_host_task", None)
            if candidate is not future and sys.modules["asyncio"].isfuture(candidate):
                return candidate
    return None
