"""Wraps the request methods of the httpx-based SDKs in a `RequestContext`."""

from functools import cache, partial
from types import ModuleType
from typing import Any, Final

from cachewatch.instrumentation.patching import wrap_function
from cachewatch.instrumentation.request_context import (
    ProviderResolver,
    wrap_in_async_request_context,
    wrap_in_request_context,
)

# Behind a gateway or a private link, only the client's class identifies the provider.
_PROVIDER_BY_CLASS_KEYWORD: Final = {
    "Azure": "azure",
    "Foundry": "azure",
    "Bedrock": "bedrock",
    "Vertex": "vertex",
}


def patch_base_clients(module: ModuleType) -> None:
    library = module.__name__.partition(".")[0]

    @cache
    def resolve_class_provider(client_class: type) -> str:
        class_names = " ".join(base.__name__ for base in client_class.__mro__)
        return next(
            (
                provider
                for keyword, provider in _PROVIDER_BY_CLASS_KEYWORD.items()
                if keyword in class_names
            ),
            library,
        )

    def resolve_provider(client: Any) -> str:
        return resolve_class_provider(client.__class__)

    # Middleware can make further attempts while a stream is read, after `request` has returned.
    for name in ("request", "_attempt_request"):
        _wrap_request_methods(
            library, resolve_provider, (module.SyncAPIClient, name), (module.AsyncAPIClient, name)
        )


def patch_litellm(module: ModuleType) -> None:
    """Patch LiteLLM's own HTTP client. The path or the host identifies the provider."""
    _wrap_request_methods(
        "litellm", lambda _: None, (module.HTTPHandler, "post"), (module.AsyncHTTPHandler, "post")
    )


def patch_interactions(module: ModuleType) -> None:
    """Patch google-genai's separate client for the Interactions API."""
    _wrap_request_methods(
        "google_genai",
        lambda _: "gemini",
        (module.BaseSDK, "do_request"),
        (getattr(module, "AsyncBaseSDK", module.BaseSDK), "do_request_async"),
    )


def _wrap_request_methods(
    library: str,
    resolve_provider: ProviderResolver,
    sync_method: tuple[type, str],
    async_method: tuple[type, str],
) -> None:
    wrap_function(*sync_method, partial(wrap_in_request_context, library, resolve_provider))
    wrap_function(*async_method, partial(wrap_in_async_request_context, library, resolve_provider))
