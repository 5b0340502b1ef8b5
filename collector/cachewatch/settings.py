"""The app's identity and export destination, from arguments, its resource and the environment."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Final
from urllib.parse import unquote

from msgspec import Struct

from cachewatch.call import UNKNOWN
from cachewatch.feature_scope import to_optional_text
from cachewatch.internal_errors import log_warning_once
from cachewatch.paths import get_configured_data_directory

DEFAULT_SPOOL_MB: Final = 256

_SERVICE_VARIABLES: Final = """SERVICE_NAME DD_SERVICE K_SERVICE AWS_LAMBDA_FUNCTION_NAME
    CONTAINER_APP_NAME WEBSITE_SITE_NAME RENDER_SERVICE_NAME RAILWAY_SERVICE_NAME FLY_APP_NAME
    HEROKU_APP_NAME"""
_VERSION_VARIABLES: Final = """SERVICE_VERSION APP_VERSION RELEASE_VERSION DD_VERSION SENTRY_RELEASE
    GIT_SHA GIT_COMMIT GIT_COMMIT_SHA COMMIT_SHA SOURCE_VERSION SOURCE_COMMIT HEROKU_BUILD_COMMIT
    HEROKU_SLUG_COMMIT HEROKU_RELEASE_VERSION RENDER_GIT_COMMIT RAILWAY_GIT_COMMIT_SHA
    VERCEL_GIT_COMMIT_SHA K_REVISION CONTAINER_APP_REVISION FLY_IMAGE_REF
    AWS_LAMBDA_FUNCTION_VERSION GITHUB_SHA CI_COMMIT_SHA"""
_ENVIRONMENT_VARIABLES: Final = """DEPLOYMENT_ENVIRONMENT APP_ENV ENVIRONMENT DD_ENV
    SENTRY_ENVIRONMENT RAILWAY_ENVIRONMENT_NAME VERCEL_ENV"""
_EPHEMERAL_DISK_VARIABLES: Final = """KUBERNETES_SERVICE_HOST AWS_LAMBDA_FUNCTION_NAME K_SERVICE
    CLOUD_RUN_JOB FUNCTION_TARGET FUNCTIONS_WORKER_RUNTIME CONTAINER_APP_NAME VERCEL DYNO
    ECS_CONTAINER_METADATA_URI_V4 FLY_APP_NAME RENDER RAILWAY_SERVICE_NAME"""
_CONTAINER_FILES: Final = ("/.dockerenv", "/run/.containerenv")
_LAUNCHER_PATTERN: Final = re.compile(
    r"-\w?|gunicorn|uvicorn|hypercorn|daphne|granian|uwsgi|flask|fastapi|celery|rq|streamlit"
    r"|pytest|ipykernel_launcher|manage|"
)


class ServiceIdentity(Struct, frozen=True):
    service: str | None = None
    version: str | None = None
    environment: str | None = None

    def with_fallback(self, fallback: ServiceIdentity) -> ServiceIdentity:
        return ServiceIdentity(
            self.service or fallback.service,
            self.version or fallback.version,
            self.environment or fallback.environment,
        )


class ExportDestination(Struct, frozen=True):
    endpoint: str | None = None
    token: str | None = None
    data_directory: Path | None = None  # None selects the user's data directory.
    spool_max_bytes: int = DEFAULT_SPOOL_MB * 2**20


class CollectorSettings(Struct, frozen=True):
    # Precedence: `explicit_identity`, the app's resource, `fallback_identity`.
    explicit_identity: ServiceIdentity
    fallback_identity: ServiceIdentity
    destination: ExportDestination


def read_settings(arguments: Mapping[str, str]) -> CollectorSettings:
    def get_option(name: str) -> str | None:
        return arguments.get(name) or _read_first_variable(f"CACHEWATCH_{name.upper()}")

    pairs = (pair.partition("=") for pair in os.getenv("OTEL_RESOURCE_ATTRIBUTES", "").split(","))
    otel_identity = get_resource_identity(
        {key.strip(): unquote(value.strip()) for key, _, value in pairs}
    )
    platform_identity = ServiceIdentity(
        _read_first_variable(_SERVICE_VARIABLES) or _infer_program_name(),
        _read_first_variable(_VERSION_VARIABLES),
        _read_first_variable(_ENVIRONMENT_VARIABLES),
    )
    return CollectorSettings(
        explicit_identity=ServiceIdentity(
            get_option("service"), get_option("version"), get_option("environment")
        ),
        fallback_identity=ServiceIdentity(_read_first_variable("OTEL_SERVICE_NAME"))
        .with_fallback(otel_identity)
        .with_fallback(platform_identity),
        destination=ExportDestination(
            get_option("endpoint"),
            get_option("token"),
            get_configured_data_directory(),
            _read_spool_max_bytes(),
        ),
    )


def get_resource_identity(resource: Mapping[str, object]) -> ServiceIdentity:
    get_attribute = resource.get
    service = to_optional_text(get_attribute("service.name"))
    return ServiceIdentity(
        None if service is None or service.startswith("unknown_service") else service,
        to_optional_text(
            get_attribute("service.version")
            or get_attribute("vcs.ref.head.revision")
            or get_attribute("deployment.id")
        ),
        to_optional_text(
            get_attribute("deployment.environment.name") or get_attribute("deployment.environment")
        ),
    )


def warn_if_spool_is_ephemeral(destination: ExportDestination) -> None:
    if destination.endpoint:
        return
    # In a generic container, a configured data directory is assumed to be a volume.
    is_in_container = destination.data_directory is None and any(
        map(os.path.exists, _CONTAINER_FILES)
    )
    if is_in_container or _read_first_variable(_EPHEMERAL_DISK_VARIABLES):
        log_warning_once(
            "no endpoint is set, so calls stay on the disk of this container or serverless "
            "runtime and are lost with it. Set CACHEWATCH_ENDPOINT to your cachewatch server."
        )


def _read_first_variable(variable_names: str) -> str | None:
    """Return the first non-empty value among the space-separated environment variables."""
    values = (os.environ.get(name, "").strip() for name in variable_names.split())
    return next((value for value in values if value not in ("", "$LATEST")), None)


def _read_spool_max_bytes() -> int:
    megabytes = _read_first_variable("CACHEWATCH_SPOOL_MB") or str(DEFAULT_SPOOL_MB)
    if not megabytes.isdecimal() or int(megabytes) == 0:
        log_warning_once(
            f"CACHEWATCH_SPOOL_MB must be a positive integer; using {DEFAULT_SPOOL_MB}"
        )
        return DEFAULT_SPOOL_MB * 2**20
    return int(megabytes) * 2**20


def _infer_program_name() -> str:
    """Return the name of the main script or package or, under a launcher, of the launched app."""
    script_path = Path(sys.argv[0] if sys.argv else "")
    name = script_path.parent.name if script_path.stem == "__main__" else script_path.stem
    if not _LAUNCHER_PATTERN.fullmatch(name):
        return name
    for argument in sys.argv[1:]:
        if target_match := re.fullmatch(r"([A-Za-z_]\w*)[\w.]*:[A-Za-z_]\w*(\(.*\))?", argument):
            return target_match[1]
    try:
        return Path.cwd().name or UNKNOWN
    except FileNotFoundError:
        return UNKNOWN
