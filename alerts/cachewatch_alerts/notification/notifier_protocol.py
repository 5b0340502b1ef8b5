"""The `Notifier` protocol, and the field types for a notifier's settings."""

from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, HttpUrl, SecretStr

# Every command imports the notifiers for their settings, and few send a notification.
lazy import httpx2

lazy from cachewatch_alerts.notification.formatting import NotificationMessage


class Notifier(Protocol):
    """Everything that is specific to one type of destination. An instance is one destination.

    Implement it as a frozen dataclass: routes whose notifiers are equal share a destination.
    """

    # The prefix of its destination names, which are stored with alerts and deliveries.
    name: ClassVar[str]
    # Each field is a key of `[alerts]` and of a route, and the variable `CACHEWATCH_<FIELD>`.
    # It needs a default, and the type `SecretStr` if errors must not quote its value.
    settings_model: ClassVar[type[BaseModel]]
    # The delay after each request to one destination.
    min_interval_s: ClassVar[float]

    @classmethod
    def from_settings(cls, settings: Any, defaults: Any) -> Self | None:
        """Return the destination that `settings` configures, or None.

        Both are instances of `settings_model`. `defaults` is the `[alerts]` table, and `settings`
        is that table or one route.
        """

    @property
    def url(self) -> SecretStr: ...

    @property
    def is_unsigned(self) -> bool:
        """Whether the notifier supports signing but has no secret."""

    def build_body(self, message: NotificationMessage) -> bytes:
        """Encode `message` as JSON. The result is stored for retries, so it must hold no secret."""

    def build_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        """Return the additional headers of one attempt. Retries have the same `message_id`."""

    def parse_error_code(self, response: httpx2.Response) -> str | None:
        """Extract the error code from a streamed `response` whose status is not 2xx.

        The result is logged and stored, so it must not be free text: error pages repeat the URL.
        """


def _validate_url(url: SecretStr) -> SecretStr:
    try:
        return SecretStr(str(HttpUrl(url.get_secret_value())))
    except ValueError:
        raise ValueError("must be a full URL that starts with https:// or http://") from None


def _unset_if_blank(value: object) -> object:
    return None if isinstance(value, SecretStr) and not value.get_secret_value().strip() else value


OptionalSecret = Annotated[SecretStr | None, BeforeValidator(_unset_if_blank)]
OptionalSecretUrl = Annotated[
    OptionalSecret, AfterValidator(lambda url: url and _validate_url(url))
]
