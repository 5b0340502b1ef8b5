"""One module for each type of destination. Settings, routing and delivery follow `NOTIFIERS`."""

from typing import Final

from cachewatch_alerts.notification.notifier_protocol import Notifier
from cachewatch_alerts.notification.notifiers import slack, webhook

NOTIFIERS: Final[list[type[Notifier]]] = [
    slack.SlackNotifier,
    webhook.WebhookNotifier,
]
