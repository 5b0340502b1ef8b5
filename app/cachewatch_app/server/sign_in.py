"""The sign-in form. It exchanges the token for a cookie, because browsers cannot add a header."""

import hmac
from typing import Final
from urllib.parse import parse_qs, quote, urlencode

from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

_COOKIE_MAX_AGE_S: Final = 30 * 24 * 3600
_MAX_FORM_BYTES: Final = 4096
_FORM_HTML: Final = """<!doctype html>
<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>Sign in to cachewatch</title>
<form method="post" style="font: 1rem system-ui; width: fit-content; margin: 20vh auto">
<h1>cachewatch</h1>
<p><label for="token">{prompt}</label></p>
<input id="token" name="token" type="password" autofocus required style="font: inherit">
<button style="font: inherit">Sign in</button>
</form>
"""


def matches_secret(candidate: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(candidate.encode(), secret.encode())


class SignInHandler:
    def __init__(self, token: str) -> None:
        self._token = token
        digest = hmac.new(token.encode(), b"cookie", "sha256").hexdigest()
        # Browsers share cookies between ports, so two servers on one host need two names.
        self._cookie_name, self._cookie_value = f"cachewatch-{digest[:6]}", digest[6:]

    def has_cookie(self, connection: HTTPConnection) -> bool:
        return matches_secret(connection.cookies.get(self._cookie_name, ""), self._cookie_value)

    async def handle_request(self, request: Request) -> Response:
        """Set the cookie and redirect if the token is valid, otherwise return the form."""
        candidate = request.query_params.get("token")
        if request.method == "POST":
            candidate = await _read_form_token(request)
        if not matches_secret((candidate or "").strip(), self._token):
            prompt = "Incorrect token. Try again." if candidate else "Enter the server's token."
            return HTMLResponse(
                _FORM_HTML.format(prompt=prompt), 401, {"www-authenticate": "Bearer"}
            )
        query = urlencode(
            [item for item in request.query_params.multi_items() if item[0] != "token"]
        )
        page = quote(request.scope["path"].rpartition("/")[2])
        # A relative URL also works when a proxy adds a path prefix.
        response = RedirectResponse(f"./{page}?{query}".removesuffix("?"), 303)
        response.set_cookie(
            self._cookie_name,
            self._cookie_value,
            max_age=_COOKIE_MAX_AGE_S,
            httponly=True,
            samesite="lax",  # "strict" would require a new sign-in for every link from Slack.
            secure=request.headers.get("x-forwarded-proto") == "https",
        )
        return response


async def _read_form_token(request: Request) -> str | None:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            return None
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0]
