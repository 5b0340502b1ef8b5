"""The HTTP client that executes operations in a server."""

from typing import Final

import httpx2
import msgspec

from cachewatch.network import is_local_host
from cachewatch_app.errors import UserError
from cachewatch_app.operations import VERSION_MISMATCH_MESSAGE, Operation

_CONNECT_TIMEOUT_S: Final = 10


class ServerUnavailableError(Exception):
    """The server is unreachable, has restarted or is overloaded. A retry may succeed."""


class RpcClient:
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        base_url = httpx2.URL(url)
        self.is_local = is_local_host(base_url.host)
        self._client = httpx2.Client(
            base_url=base_url,
            headers=headers,
            trust_env=not self.is_local,
            verify=base_url.scheme == "https",  # Loading certificates takes longer than a report.
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        )

    def execute_operation[Request, Result](
        self, operation: Operation[Request, Result], request: Request
    ) -> Result:
        response = self._send_request(
            "POST", f"api/operations/{operation.name}", msgspec.msgpack.encode(request)
        )
        if response.status_code == httpx2.codes.NOT_FOUND:
            raise UserError(
                f"The server at {self._client.base_url.netloc.decode()} rejected the request. "
                + VERSION_MISMATCH_MESSAGE
            )
        if not response.is_success:
            raise UserError(
                response.text[:2000] or f"The server returned HTTP {response.status_code}."
            )
        try:
            result: Result = msgspec.msgpack.decode(response.content, type=operation.result_type)
        except msgspec.DecodeError:
            raise UserError(
                f"The response from {self._client.base_url.host} cannot be decoded. "
                + VERSION_MISMATCH_MESSAGE
            ) from None
        return result

    def ping_server(self) -> None:
        """Raise `ServerUnavailableError` unless the server is up. Every version has this route."""
        self._send_request("GET", "healthz")

    def close(self) -> None:
        self._client.close()

    def _send_request(self, method: str, path: str, body: bytes | None = None) -> httpx2.Response:
        try:
            response = self._client.request(method, path, content=body)
        except httpx2.TransportError as error:
            raise ServerUnavailableError(str(error)) from error
        if response.status_code in (httpx2.codes.CONFLICT, httpx2.codes.TOO_MANY_REQUESTS):
            raise ServerUnavailableError(response.text)
        return response
