"""Deterministic call sequences for detector tests, and helpers that run the detector on them.

Uncached, cache read and cache write tokens cost $3, $0.30 and $3.75 per million.
"""

from cachewatch.cache_rules import CacheRules
from cachewatch.call import SECOND_US
from cachewatch_alerts.detection import AlertDetector
from cachewatch_analysis.prices import PriceResolver
from tests.support.calls import NOON_US, make_call

PRICE_RESOLVER = PriceResolver()
CACHE_RULES = CacheRules()


class TrafficBuilder:
    """Builds `calls`: by default one every 10 s, with a 1,800-token prefix and 200 uncached."""

    def __init__(self, start_us=NOON_US + 432 * SECOND_US, **fields):
        self.now_us = start_us
        self.default_fields = fields
        self.calls = []

    def add_calls(
        self, call_count, read_tokens, write_tokens, uncached_tokens=200, interval_s=10, **fields
    ):
        usage_fields = {
            "uncached_tokens": uncached_tokens,
            "cache_read_tokens": read_tokens,
            "cache_write_tokens": write_tokens,
            "duration_ms": min(interval_s * 900, 2000),
        }
        for _ in range(call_count):
            self.now_us += round(interval_s * SECOND_US)
            self.calls.append(
                make_call(start_us=self.now_us, **usage_fields | self.default_fields | fields)
            )
        return self

    def add_hits(self, call_count, version="v1", **fields):
        return self.add_calls(call_count, 1800, 0, version=version, **fields)

    def add_misses(self, call_count, version="v2", **fields):
        return self.add_calls(call_count, 0, 1800, version=version, **fields)

    def add_healthy_version(self, call_count, version="v1", **fields):
        """Add `call_count` calls of `version`: one cache miss that writes the prefix, then hits."""
        return self.add_misses(1, version, **fields).add_hits(call_count - 1, version, **fields)

    def add_unreported_calls(self, call_count, version="v2", **fields):
        fields = {"unreported_input_tokens": 2000} | fields
        return self.add_calls(call_count, None, None, None, version=version, **fields)


def make_detector(state=None):
    return AlertDetector(PRICE_RESOLVER.get_rates, CACHE_RULES.get_rule, state)


def detect_events(calls, detector=None):
    detector = detector or make_detector()
    return [event for call in calls for event in detector.observe_call(call)]


def summarize_events(calls, detector=None):
    """Return the alert kind and transition of each event, as in "drop fired"."""
    return [f"{event.alert.kind} {event.transition}" for event in detect_events(calls, detector)]
