"""A third notifier, registered in each process that has this directory on `PYTHONPATH`."""

import json
from dataclasses import dataclass

from pydantic import BaseModel, SecretStr

from cachewatch_alerts.notification.notifier_protocol import OptionalSecret, OptionalSecretUrl
from cachewatch_alerts.notification.notifiers import NOTIFIERS


class PagerSettings(BaseModel):
    pager_url: OptionalSecretUrl = None
    pager_token: OptionalSecret = None
    pager_priority: int = 3


@dataclass(frozen=True)
class PagerNotifier:
    name = "pager"
    settings_model = PagerSettings
    min_interval_s = 2
    is_unsigned = False

    url: SecretStr
    token: SecretStr
    priority: int

    @classmethod
    def from_settings(cls, settings, defaults):
        token = settings.pager_token or defaults.pager_token
        return settings.pager_url and cls(settings.pager_url, token, settings.pager_priority)

    def build_body(self, message):
        return json.dumps({"title": message.headline, "priority": self.priority}).encode()

    def build_headers(self, message_id, body):
        return {"authorization": f"Token {self.token.get_secret_value()}"}

    def parse_error_code(self, response):
        return response.headers.get("x-error-code")


NOTIFIERS.append(PagerNotifier)
