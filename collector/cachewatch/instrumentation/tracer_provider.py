"""Adds `CacheSpanProcessor` to the app's global tracer provider as soon as one is set."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachewatch.instrumentation.patching import wrap_function
from cachewatch.internal_errors import suppress_internal_errors
from cachewatch.recorder import recorder
lazy from cachewatch.span_processor import CacheSpanProcessor


def patch_global_tracer_provider(trace: ModuleType) -> None:
    is_attached = False

    @suppress_internal_errors
    def attach_processor() -> None:
        nonlocal is_attached
        # `get_tracer_provider()` may set a provider as a side effect.
        provider = trace._TRACER_PROVIDER
        if is_attached or not hasattr(provider, "add_span_processor"):
            return
        is_attached = True
        recorder.resource_attributes = getattr(
            getattr(provider, "resource", None), "attributes", None
        )
        provider.add_span_processor(CacheSpanProcessor())

    def wrap_provider_setter(set_provider: Callable[..., None]) -> Callable[..., None]:
        def set_provider_and_attach(*args: Any, **kwargs: Any) -> None:
            set_provider(*args, **kwargs)
            attach_processor()

        return set_provider_and_attach

    # Wrap the private function, because the app may have imported the public one by name.
    wrap_function(trace, "_set_tracer_provider", wrap_provider_setter)
    attach_processor()
