"""Parser for CACHEWATCH_DATABASE_URL. No error message includes the password."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from cachewatch_ingest.errors import StoreError

_URL_FORMAT_HINT: Final = "Use clickhouse://USER:PASSWORD@HOST:PORT/DATABASE or chdb:///PATH."
_DEFAULT_DATABASE: Final = "cachewatch"
_FILE_OPTIONS: Final = ("ca_cert", "client_cert", "client_cert_key")
_BOOLEAN_BY_TEXT: Final = {"true": True, "1": True, "false": False, "0": False}
_NATIVE_PORTS: Final = (9000, 9440)
_TLS_PORTS: Final = (443, 8443)


@dataclass(frozen=True)
class ClickHouseConfig:
    display_name: str
    database: str
    cluster: str | None
    directory: Path | None  # The directory of chdb's files, or None for a server.
    client_arguments: dict[str, Any] = field(repr=False)


def parse_database_url(url: str) -> ClickHouseConfig:
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:
        raise _build_url_error(
            "its host or port cannot be parsed; percent-encode the password"
        ) from None
    options = dict(parse_qsl(parts.query))
    if parts.scheme == "chdb":
        return _parse_chdb_url(parts, options)
    if parts.scheme != "clickhouse":
        raise _build_url_error("it must start with clickhouse:// or chdb://")
    if "@" in parts.path + parts.query + parts.fragment:
        raise _build_url_error("a / ? or # in the password must be percent-encoded")
    if not parts.hostname:
        raise _build_url_error("it has no host")
    if port in _NATIVE_PORTS:
        raise _build_url_error(
            f"{port} is the native port, but cachewatch uses HTTP, usually on 8123 or 8443"
        )
    _check_options(options, "cluster", "secure", *_FILE_OPTIONS)
    is_secure = _BOOLEAN_BY_TEXT.get(options.get("secure", str(port in _TLS_PORTS)).lower())
    if is_secure is None:
        raise _build_url_error("secure must be true or false")
    port = port or (8443 if is_secure else 8123)
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    arguments: dict[str, Any] = {
        "host": host,
        "port": port,
        "interface": "https" if is_secure else "http",
        "username": unquote(parts.username or "default"),
        "password": unquote(parts.password or ""),
        "autogenerate_session_id": False,
    }
    arguments.update((name, options[name]) for name in _FILE_OPTIONS if name in options)
    database = _validate_identifier("database", parts.path.strip("/") or _DEFAULT_DATABASE)
    cluster = _validate_identifier("cluster", options["cluster"]) if "cluster" in options else None
    return ClickHouseConfig(f"ClickHouse at {host}:{port}", database, cluster, None, arguments)


def _parse_chdb_url(parts: SplitResult, options: dict[str, str]) -> ClickHouseConfig:
    if parts.netloc or not parts.path.startswith("/") or not parts.path.strip("/"):
        raise _build_url_error(
            "chdb needs three slashes followed by the absolute path of a directory"
        )
    _check_options(options, "database")
    directory = Path("/", unquote(parts.path).lstrip("/"))
    database = _validate_identifier("database", options.get("database", _DEFAULT_DATABASE))
    arguments = {"interface": "chdb", "path": str(directory)}
    return ClickHouseConfig(f"chdb in {directory}", database, None, directory, arguments)


def _check_options(options: dict[str, str], *allowed_options: str) -> None:
    if options.keys() - allowed_options:
        raise _build_url_error(f"it has an option other than {', '.join(allowed_options)}")


def _validate_identifier(kind: str, name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise _build_url_error(f"the {kind} name may contain only letters, digits, _ and -")
    return name


def _build_url_error(cause: str) -> StoreError:
    return StoreError(f"CACHEWATCH_DATABASE_URL is invalid: {cause}. {_URL_FORMAT_HINT}")
