"""`AlertDetector`, whose output depends only on the observed calls and their timestamps."""

from collections.abc import Callable
from typing import Final

import msgspec

from cachewatch.cache_rules import CacheRule
from cachewatch.call import DAY_US, Call
from cachewatch_alerts.detection.alert import Alert, AlertEvent
from cachewatch_alerts.detection.feature_detector import FeatureDetector
lazy from cachewatch_analysis.prices import TokenRates

_IDLE_EVICTION_US: Final = 35 * DAY_US

type _FeatureKey = tuple[str, str | None, str]  # Service, environment and feature.


class AlertDetector:
    """Routes each call to its `FeatureDetector`. Calls must be roughly ordered by end time."""

    def __init__(
        self,
        get_rates: Callable[[Call], TokenRates | None],
        get_cache_rule: Callable[[str, str], CacheRule],
        encoded_state: bytes | None = None,
    ) -> None:
        self._get_rates = get_rates
        self._get_cache_rule = get_cache_rule
        self._detector_by_feature: dict[_FeatureKey, FeatureDetector] = {}
        if encoded_state is not None:
            self._detector_by_feature = msgspec.msgpack.decode(
                encoded_state, type=dict[_FeatureKey, FeatureDetector]
            )

    def observe_call(self, call: Call) -> list[AlertEvent]:
        if call.status != "ok" and call.cache_read_tokens is None:
            return []  # A failed call is no evidence about the cache or about missing usage.
        key = (call.service, call.environment, call.feature)
        detector = self._detector_by_feature.get(key)
        if detector is None:
            detector = self._detector_by_feature[key] = FeatureDetector()
        rule = self._get_cache_rule(call.provider, call.model)
        return detector.observe_call(call, self._get_rates(call), rule)

    def advance_time(self, now_us: int) -> list[AlertEvent]:
        """Resolve the alerts of canaries and features that have no calls left by `now_us`."""
        events = []
        for key, detector in list(self._detector_by_feature.items()):
            events += detector.settle(now_us, now_us)
            last_call_us = max(detector.traffic.last_us, detector.traffic.last_but_one_us)
            if now_us - last_call_us > _IDLE_EVICTION_US:
                del self._detector_by_feature[key]
        return events

    def accept_alert(self, alert_id: str) -> Alert | None:
        """Accept the open alert `alert_id` as the new baseline, without emitting an event.

        Returns the alert, or None if it is not open.
        """
        for detector in self._detector_by_feature.values():
            for alert in detector.get_open_alerts():
                if alert.id == alert_id:
                    detector.accept(alert)
                    return alert
        return None

    def get_open_alerts(self) -> list[Alert]:
        return [*detector.get_open_alerts() for detector in self._detector_by_feature.values()]

    def encode_state(self) -> bytes:
        """Return the `encoded_state` from which a new detector continues exactly like this one."""
        return msgspec.msgpack.encode(self._detector_by_feature)
