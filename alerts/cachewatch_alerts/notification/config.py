"""The `[alerts]` table of cachewatch.toml: destinations, routes and the reminder interval."""

from typing import Annotated, Final, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from cachewatch.dimensions import ALERT_LABELS
from cachewatch_alerts.notification.notifiers import NOTIFIERS
from cachewatch_alerts.storage.label_patterns import matches_label

# Reversed, because pydantic orders fields, and so their errors, from the last base to the first.
_SETTINGS_MODELS: Final = [notifier.settings_model for notifier in reversed(NOTIFIERS)]


def _is_secret_type(annotation: object) -> bool:
    return annotation is SecretStr or any(map(_is_secret_type, get_args(annotation)))


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


_LabelPatterns = Annotated[tuple[str, ...], BeforeValidator(_wrap_string_in_list)]
_AlertKinds = Annotated[
    tuple[Literal["drop", "waste", "telemetry"], ...], BeforeValidator(_wrap_string_in_list)
]


class ReceiverConfig(*_SETTINGS_MODELS, BaseModel):  # type: ignore[misc]
    """The settings fields of every notifier."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _wrap_secrets(cls, values: object) -> object:
        """Wrap secrets in `SecretStr`, since errors quote their input. Unknown keys count too."""
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields.items()
        public_keys = {key for key, field in fields if not _is_secret_type(field.annotation)}
        return {
            key: value
            if key in public_keys or isinstance(value, SecretStr | None)
            else SecretStr(str(value))
            for key, value in values.items()
        }


class RouteConfig(ReceiverConfig):
    """Receives the alerts that match all `conditions`. A route with no URL notifies nobody."""

    name: str | None = None
    service: _LabelPatterns = ()
    feature: _LabelPatterns = ()
    environment: _LabelPatterns = ()
    kind: _AlertKinds = ()
    also_default: bool = False

    @property
    def conditions(self) -> dict[str, tuple[str, ...]]:
        labels = (label for label in (*ALERT_LABELS, "kind") if label in RouteConfig.model_fields)
        return {label: patterns for label in labels if (patterns := getattr(self, label))}

    def matches_alert(self, alert: object) -> bool:
        return all(
            any(matches_label(getattr(alert, label), pattern) for pattern in patterns)
            for label, patterns in self.conditions.items()
        )


class AlertsConfig(ReceiverConfig):
    """An alert follows the first route that matches it, or else uses these destinations."""

    remind_hours: float = Field(default=24, ge=0, le=24 * 365)  # 0 disables reminders.
    routes: tuple[RouteConfig, ...] = ()
