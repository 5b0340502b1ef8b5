"""Routing of alerts to destinations, which other packages identify by name, never by URL."""

from cachewatch_alerts.detection import Alert
from cachewatch_alerts.notification.config import AlertsConfig, ReceiverConfig, RouteConfig
from cachewatch_alerts.notification.notifier_protocol import Notifier
from cachewatch_alerts.notification.notifiers import NOTIFIERS


class AlertRouter:
    def __init__(self, config: AlertsConfig) -> None:
        self.notifier_by_destination: dict[str, Notifier] = {}
        self._config = config
        self._default_names = self._register_destinations(config, "")
        self._routes_with_names = [
            (route, self._register_destinations(route, f" ({_get_route_name(route)})"))
            for route in config.routes
        ]

    def get_destination_names(self, alert: Alert) -> list[str]:
        for route, names in self._routes_with_names:
            if route.matches_alert(alert):
                if route.also_default:
                    return list(dict.fromkeys(names + self._default_names))
                return names
        return self._default_names

    def _register_destinations(
        self, receiver_config: ReceiverConfig, name_suffix: str
    ) -> list[str]:
        """Register each destination that `receiver_config` sets, and return their names."""
        return [
            self._register_notifier(notifier.name + name_suffix, notifier)
            for notifier_type in NOTIFIERS
            if (notifier := notifier_type.from_settings(receiver_config, self._config))
        ]

    def _register_notifier(self, name: str, notifier: Notifier) -> str:
        # Routes with equal notifiers share a destination, so it is notified once per deploy.
        for existing_name, existing_notifier in self.notifier_by_destination.items():
            if existing_notifier == notifier:
                return existing_name
        if name in self.notifier_by_destination:
            name = f"{name} #{len(self.notifier_by_destination) + 1}"
        self.notifier_by_destination[name] = notifier
        return name


def _get_route_name(route: RouteConfig) -> str:
    """Name `route` without its index, so that reordering routes misroutes no pending delivery."""
    conditions = (f"{label}={','.join(values)}" for label, values in route.conditions.items())
    return route.name or " ".join(conditions) or "all"
