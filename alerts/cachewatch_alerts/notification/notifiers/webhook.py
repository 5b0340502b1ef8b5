"""Generic webhooks, with the payload and the signature that Standard Webhooks specifies."""

import base64
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Self

import msgspec
from pydantic import BaseModel, SecretStr, field_validator
lazy import httpx2

from cachewatch_alerts.notification.notifier_protocol import OptionalSecret, OptionalSecretUrl
lazy from cachewatch_alerts.notification.formatting import NotificationMessage, sum_known_amounts
lazy from cachewatch_alerts.storage.models import serialize_alert
lazy from cachewatch_ingest.timestamps import format_time

MAX_BODY_BYTES: Final = 20_000


class WebhookSettings(BaseModel):
    webhook_url: OptionalSecretUrl = None
    webhook_secret: OptionalSecret = None

    @field_validator("webhook_secret")
    @classmethod
    def _validate_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        with suppress(ValueError):
            if secret is None or _decode_signing_key(secret):
                return secret
        raise ValueError(
            'must be "whsec_" followed by base64; generate one with: '
            "echo whsec_$(openssl rand -base64 32)"
        )


@dataclass(frozen=True)
class WebhookNotifier:
    name: ClassVar[str] = "webhook"
    settings_model: ClassVar[type[BaseModel]] = WebhookSettings
    min_interval_s: ClassVar[float] = 0

    url: SecretStr
    secret: SecretStr | None

    @classmethod
    def from_settings(cls, settings: WebhookSettings, defaults: WebhookSettings) -> Self | None:
        secret = settings.webhook_secret or defaults.webhook_secret
        return cls(settings.webhook_url, secret) if settings.webhook_url else None

    @property
    def is_unsigned(self) -> bool:
        return self.secret is None

    def build_body(self, message: NotificationMessage) -> bytes:
        """Serialize `message` with as many of its alerts as fit in `MAX_BODY_BYTES`."""
        alerts = [item.view.alert for item in message.items]
        entries: list[dict[str, Any]] = []
        payload = {
            "type": f"alert.{message.reason}",
            "timestamp": format_time(message.time_us),
            "data": {
                "summary": message.summary,
                "url": message.url,
                "lost_usd_per_day": sum_known_amounts(alert.lost_usd_per_day for alert in alerts),
                "lost_usd": sum_known_amounts(alert.lost_usd for alert in alerts),
                "alert_count": len(alerts),
                "alerts": entries,
            },
        }
        remaining_bytes = MAX_BODY_BYTES - len(msgspec.json.encode(payload))
        for item in message.items:
            entry = serialize_alert(item.view) | {"url": item.url}
            remaining_bytes -= len(msgspec.json.encode(entry)) + 1
            if remaining_bytes < 0 and entries:
                break
            entries.append(entry)
        return msgspec.json.encode(payload)

    def build_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        headers = {"webhook-id": message_id, "webhook-timestamp": timestamp}
        if self.secret:
            signed_content = f"{message_id}.{timestamp}.".encode() + body
            digest = hmac.digest(_decode_signing_key(self.secret), signed_content, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return headers

    def parse_error_code(self, response: httpx2.Response) -> None:
        """Standard Webhooks defines no error body."""


def _decode_signing_key(secret: SecretStr) -> bytes:
    """Decode the HMAC key from `secret`, whose base64 padding is optional."""
    encoded = secret.get_secret_value().strip().removeprefix("whsec_").rstrip("=")
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
