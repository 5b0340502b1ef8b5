"""One HTTP delivery attempt and its result. URLs are secrets, so no result or log has one."""

import logging
import time
from contextlib import suppress
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from typing import Final, Literal

import httpx2
from msgspec import Struct

from cachewatch.network import is_local_host
from cachewatch_alerts.notification.notifier_protocol import Notifier

REQUEST_TIMEOUT_S: Final = 15
MAX_RETRY_AFTER_S: Final = 6 * 3600
_HEADERS: Final = {"content-type": "application/json", "user-agent": "cachewatch"}

_is_posting: ContextVar[bool] = ContextVar("is_posting", default=False)
# These loggers print URLs, so suppress their records during an attempt.
for _logger_name in ("httpx2", "httpcore2.connection", "httpcore2.http11", "httpcore2.proxy"):
    logging.getLogger(_logger_name).addFilter(lambda _: not _is_posting.get())


class DeliveryAttemptResult(Struct, frozen=True):
    outcome: Literal["delivered", "retry", "rejected", "gone"]
    error: str | None = None
    status_code: int | None = None
    retry_after_s: float = 0


def post_message(notifier: Notifier, message_id: str, body: bytes) -> DeliveryAttemptResult:
    token = _is_posting.set(True)
    try:
        url = httpx2.URL(notifier.url.get_secret_value())
        headers = _HEADERS | notifier.build_headers(message_id, body)
        mounts = _build_proxy_bypass(url)
        with (
            httpx2.Client(timeout=REQUEST_TIMEOUT_S, mounts=mounts) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            return _classify_response(notifier, response)
    except httpx2.TimeoutException:
        return DeliveryAttemptResult("retry", f"timed out after {REQUEST_TIMEOUT_S} seconds")
    except httpx2.ConnectError as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        return DeliveryAttemptResult(
            "retry", "the TLS certificate is not trusted" if is_untrusted else "could not connect"
        )
    except Exception as error:  # The error's text can contain the URL, so report only its type.
        return DeliveryAttemptResult("retry", f"the request failed ({type(error).__name__})")
    finally:
        _is_posting.reset(token)


def _build_proxy_bypass(url: httpx2.URL) -> dict[str, None]:
    """Return the `mounts` that disable the proxy for `url` if its host is local."""
    return {f"{url.scheme}://{url.netloc.decode()}": None} if is_local_host(url.host) else {}


def _classify_response(notifier: Notifier, response: httpx2.Response) -> DeliveryAttemptResult:
    if response.is_success:
        return DeliveryAttemptResult("delivered")
    status_code = response.status_code
    error = f"HTTP {status_code}"
    if error_code := notifier.parse_error_code(response):
        error += f" {error_code}"
    if status_code == 410:
        return DeliveryAttemptResult("gone", error)
    if 300 <= status_code < 400:
        return DeliveryAttemptResult(
            "rejected", f"{error}: redirects are not followed; set the final URL"
        )
    if status_code in (408, 429) or status_code >= 500:
        retry_after_s = _parse_retry_after_s(response.headers.get("retry-after", ""))
        return DeliveryAttemptResult("retry", error, status_code, retry_after_s)
    return DeliveryAttemptResult("rejected", error)


def _parse_retry_after_s(header: str) -> float:
    """Parse `header` as seconds or an HTTP date. Return 0 if it is invalid or in the past."""
    delay_s = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(header)
        delay_s = mktime_tz(date) - time.time() if date else float(header)
    return min(delay_s, MAX_RETRY_AFTER_S) if delay_s > 0 else 0
