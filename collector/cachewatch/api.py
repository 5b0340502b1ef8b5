"""The public functions of the hook. Internal errors are logged and never raised in the app."""

from collections.abc import Mapping

from cachewatch import instrumentation
from cachewatch.internal_errors import suppress_internal_errors
from cachewatch.recorder import FLUSH_TIMEOUT_S, recorder
lazy from cachewatch.instrumentation.manual_recording import record_response


def instrument(
    *,
    service: str | None = None,
    version: str | None = None,
    environment: str | None = None,
    endpoint: str | None = None,
    token: str | None = None,
) -> None:
    """Record every call of the supported SDKs, and the LLM spans of the app's tracer provider.

    It may be called before or after the app imports the SDKs, creates their clients or sets up
    tracing. A repeated call updates only the arguments that it passes.
    """
    suppress_internal_errors(recorder.configure)(
        service=service, version=version, environment=environment, endpoint=endpoint, token=token
    )
    suppress_internal_errors(instrumentation.install_import_hooks)()


def record(
    response: object,
    request: Mapping[str, object] | bytes | str | None = None,
    *,
    provider: str | None = None,
    model: str | None = None,
    duration_ms: float | None = None,
    ttft_ms: float | None = None,
) -> None:
    """Record a call that was made without a supported SDK and has just ended.

    `response` is JSON (as text or decoded), an SDK's response object, a list of stream events, or
    an httpx or requests response. `request` is fingerprinted and then discarded.
    """
    # The lambda resolves the lazy import inside `suppress_internal_errors`.
    suppress_internal_errors(
        lambda: record_response(response, request, provider, model, duration_ms, ttft_ms)
    )()


def flush(timeout_s: float = FLUSH_TIMEOUT_S) -> bool:
    """Wait up to `timeout_s` for finished calls to reach the server, or the spool if no endpoint.

    Return False if some calls are still pending. They are retained and retried.
    """
    return bool(suppress_internal_errors(recorder.flush)(timeout_s))
