"""Authentication and Host and Origin checks. Pure ASGI, so they cover the websocket too."""

from dataclasses import dataclass
from typing import Final
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cachewatch.network import is_loopback
from cachewatch_app.data_directory_lock import RUN_KEY_HEADER
from cachewatch_app.server.sign_in import SignInHandler, matches_secret

_PROXY_HEADERS: Final = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto")
_RESPONSE_HEADERS: Final = [
    # Makes the browser block requests from the page to any other host.
    (
        b"content-security-policy",
        b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
        b"frame-ancestors 'self'; form-action 'self'",
    ),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


@dataclass(frozen=True)
class AuthSecrets:
    token: str | None  # None only on loopback, where no authentication is required.
    ingest_token: str | None
    run_key: str


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        auth_secrets: AuthSecrets,
        *,
        is_on_loopback: bool,
        public_url: str | None,
    ):
        self._app = app
        self._secrets = auth_secrets
        self._is_on_loopback = is_on_loopback
        self._public_url = urlsplit(public_url or "")
        self._sign_in_handler = SignInHandler(auth_secrets.token) if auth_secrets.token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        connection = HTTPConnection(scope)
        early_response = self._check_host_and_origin(connection) or await self._authenticate(
            connection, receive
        )
        if early_response is not None and scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_RESPONSE_HEADERS]
            await send(message)

        # Remove Origin: for an unknown one, Streamlit would look up its own public IP address.
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"origin"]
        return await (early_response or self._app)(scope, receive, send_with_headers)

    def _check_host_and_origin(self, connection: HTTPConnection) -> Response | None:
        """Return a 403 response for DNS rebinding or a cross-origin request, otherwise None."""
        headers = connection.headers
        if self._is_on_loopback and not self._is_allowed_host(headers):
            return _build_error_response(
                403, "The Host header is not allowed. Behind a proxy, set CACHEWATCH_PUBLIC_URL."
            )
        allowed_hosts = {
            headers.get("host"),
            headers.get("x-forwarded-host"),
            self._public_url.netloc,
        } - {""}
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] not in allowed_hosts:
            return _build_error_response(
                403, "The Origin header is not allowed. Behind a proxy, set CACHEWATCH_PUBLIC_URL."
            )
        return None

    def _is_allowed_host(self, headers: Headers) -> bool:
        if any(name in headers for name in _PROXY_HEADERS):
            return self._sign_in_handler is not None  # A proxy exposes loopback to the network.
        try:
            host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host == self._public_url.hostname

    async def _authenticate(self, connection: HTTPConnection, receive: Receive) -> Response | None:
        """Return None if the request is authorised, otherwise an error or sign-in response."""
        scope, headers = connection.scope, connection.headers
        if (run_key := headers.get(RUN_KEY_HEADER)) is not None:
            is_current_run = matches_secret(run_key, self._secrets.run_key)
            return (
                None
                if is_current_run
                else _build_error_response(409, "The server process with this run key has stopped.")
            )
        path: str = scope["path"]
        if self._sign_in_handler is None or path == "/healthz":
            return None
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        bearer_token = bearer_token.strip() if scheme.lower() == "bearer" else ""
        if matches_secret(bearer_token, self._secrets.token):
            return None
        is_ingest = scope.get("method") == "POST" and path.startswith("/v1/")
        if matches_secret(bearer_token, self._secrets.ingest_token):
            return (
                None
                if is_ingest
                else _build_error_response(403, "The ingest token can only send calls.")
            )
        is_page = scope["type"] == "http" and not path.startswith(("/v1/", "/api/", "/metrics"))
        if is_page and "token" in connection.query_params:
            return await self._sign_in_handler.handle_request(Request(scope, receive))
        if self._sign_in_handler.has_cookie(connection):
            return None
        if is_page:
            return await self._sign_in_handler.handle_request(Request(scope, receive))
        return _build_error_response(401, "Send the server's token as `Authorization: Bearer`.")


def _build_error_response(status: int, reason: str) -> Response:
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return PlainTextResponse(reason + "\n", status, headers)
