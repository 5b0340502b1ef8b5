"""Patches each supported library when it is imported, without importing any of them.

Calls are captured where httpx sends them, so the recorded bytes are the bytes on the wire. The
SDKs' methods are wrapped only to identify their requests and to group the retries of one call.
"""

from functools import cache

from cachewatch.instrumentation.patching import register_import_hook
lazy from cachewatch.instrumentation.botocore_client import patch_botocore
lazy from cachewatch.instrumentation.google_genai import patch_genai_client, patch_lazy_streams
lazy from cachewatch.instrumentation.httpx_client import patch_httpx
lazy from cachewatch.instrumentation.sdk_clients import (
    patch_base_clients,
    patch_interactions,
    patch_litellm,
)
lazy from cachewatch.instrumentation.tracer_provider import patch_global_tracer_provider


@cache
def install_import_hooks() -> None:
    # Each lambda defers the lazy import of its patch function until the library is imported.
    register_import_hook("httpx2", lambda module: patch_httpx(module))
    register_import_hook("httpx", lambda module: patch_httpx(module))
    register_import_hook("anthropic._base_client", lambda module: patch_base_clients(module))
    register_import_hook("openai._base_client", lambda module: patch_base_clients(module))
    register_import_hook(
        "litellm.llms.custom_httpx.http_handler", lambda module: patch_litellm(module)
    )
    register_import_hook("google.genai._gaos.basesdk", lambda module: patch_interactions(module))
    register_import_hook("google.genai._api_client", lambda module: patch_genai_client(module))
    register_import_hook("google.genai.models", lambda module: patch_lazy_streams(module))
    register_import_hook("google.genai.chats", lambda module: patch_lazy_streams(module))
    register_import_hook("botocore.client", lambda module: patch_botocore(module))
    register_import_hook("opentelemetry.trace", lambda module: patch_global_tracer_provider(module))
