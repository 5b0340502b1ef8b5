"""Settings. Options override the environment, which overrides cachewatch.toml."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Final

from pydantic import AfterValidator, Field, HttpUrl, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from cachewatch.cache_rules import RuleOverride
from cachewatch.paths import get_data_directory
from cachewatch_alerts.notification.config import AlertsConfig, ReceiverConfig
from cachewatch_analysis.prices import CustomPrice
from cachewatch_app.errors import UserError

SETTINGS_FILE: Final = "cachewatch.toml"
DEFAULT_PORT: Final = 8318

BaseUrl = Annotated[str, AfterValidator(lambda url: str(HttpUrl(url)).rstrip("/"))]


class AppSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CACHEWATCH_", env_ignore_empty=True, extra="forbid", hide_input_in_errors=True
    )

    # Not a key of the settings file: the hook needs the same directory and reads no such file.
    data: Path = Field(default_factory=get_data_directory)
    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    public_url: BaseUrl | None = None
    endpoint: BaseUrl | None = None
    token: SecretStr | None = None
    ingest_token: SecretStr | None = None
    database_url: SecretStr | None = None
    hash_key: SecretStr | None = None
    retention_days: int | None = Field(None, ge=1)
    prices: list[CustomPrice] = []
    aliases: dict[str, str] = {}
    cache_rules: list[RuleOverride] = []
    alerts: AlertsConfig = AlertsConfig()


def load_settings(**options: Any) -> AppSettings:
    """Load and validate the settings, or raise `UserError`. Options that are None are ignored."""
    path = _find_settings_file()
    file_values = _read_settings_file(path) if path else {}
    option_values = {name: value for name, value in options.items() if value is not None}
    overrides = EnvSettingsSource(AppSettings)() | option_values
    receiver_values = {
        name: value
        for name in ReceiverConfig.model_fields
        if (value := os.environ.get(get_variable_name(name)))
    }
    values = file_values | overrides
    if isinstance(alerts := values.get("alerts", {}), dict):
        values["alerts"] = alerts | receiver_values
    try:
        settings = AppSettings.model_validate(values)
    except ValidationError as error:
        source_by_location: dict[Any, str] = {
            (name,): get_variable_name(name) for name in overrides
        }
        source_by_location |= {(name,): f"--{name}" for name in option_values}
        source_by_location |= {
            ("alerts", name): get_variable_name(name) for name in receiver_values
        }
        raise UserError(_format_validation_error(error, path, source_by_location)) from None
    settings.data = settings.data.expanduser().absolute()
    return settings


def reveal_secret(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


def get_variable_name(setting_name: str) -> str:
    return f"CACHEWATCH_{setting_name.upper()}"


def _find_settings_file() -> Path | None:
    if configured_path := os.environ.get("CACHEWATCH_CONFIG"):
        return Path(configured_path)
    candidates = (Path.cwd() / SETTINGS_FILE, get_data_directory() / SETTINGS_FILE)
    return next((path for path in candidates if os.access(path, os.F_OK)), None)


def _read_settings_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: TOML must be UTF-8. Save the file in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: {error}") from None
    except RecursionError:
        raise UserError(f"{path}: values are nested too deeply") from None
    if "data" in values:
        raise UserError(
            f"{path}: data: set CACHEWATCH_DATA instead, because apps do not read this file"
        )
    return values


def _format_validation_error(
    error: ValidationError, path: Path | None, source_by_location: Mapping[Any, str]
) -> str:
    lines = []
    for detail in error.errors(include_input=False):
        location = detail["loc"]
        keys = " ".join(f"entry {key + 1}" if isinstance(key, int) else key for key in location)
        source = (
            source_by_location.get(location[:2])
            or source_by_location.get(location[:1])
            or f"{path}: {keys}"
        )
        is_unknown_key = detail["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "there is no such setting" if is_unknown_key else detail["msg"]
        lines.append(f"{source}: {cause.removeprefix('Value error, ')}")
    return "\n".join(lines)
