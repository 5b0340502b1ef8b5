"""The alert service on a real store and loopback destinations, with a manual clock."""

from cachewatch.call import DAY_US, SECOND_US, get_now_us
from cachewatch_alerts.notification.config import AlertsConfig
from cachewatch_alerts.service import AlertService
from cachewatch_analysis.filtering import CallFilter
from tests.support.calls import make_call
from tests.support.processes import wait_until

DASHBOARD_URL = "http://127.0.0.1:8318"
CALL_INTERVAL_US = 10 * SECOND_US
HEALTHY_USAGE = {"uncached_tokens": 1000, "cache_read_tokens": 9000, "cache_write_tokens": 0}
REGRESSED_USAGE = {"uncached_tokens": 1000, "cache_read_tokens": 0, "cache_write_tokens": 9000}
UNREPORTED_USAGE = dict.fromkeys(HEALTHY_USAGE) | {"unreported_input_tokens": 10_000}


def make_periodic_calls(start_us, call_count, version, usage, features=("reply",), **fields):
    """Return `call_count` calls per feature, 10 s apart. Each regressed call has a new prompt."""
    return [
        make_call(
            start_us=start_us + index * CALL_INTERVAL_US,
            feature=feature,
            version=version,
            prompt_hash=f"{start_us}-{index}" if usage is REGRESSED_USAGE else "steady",
            **usage | fields,
        )
        for index in range(call_count)
        for feature in features
    ]


def make_regression_calls(end_us, **fields):
    """Return 100 healthy calls of v1, then 30 regressed calls of v2, the last at `end_us`."""
    return [
        *make_periodic_calls(end_us - 129 * CALL_INTERVAL_US, 100, "v1", HEALTHY_USAGE, **fields),
        *make_periodic_calls(end_us - 29 * CALL_INTERVAL_US, 30, "v2", REGRESSED_USAGE, **fields),
    ]


class AlertHarness:
    def __init__(self, analysis_context, webhook):
        self.analysis_context = analysis_context
        self.webhook = webhook
        # In the past, because calls with a future timestamp are clamped to their arrival time.
        self.clock_us = get_now_us() - 20 * DAY_US
        self.service = None
        self.restart_service()

    def restart_service(self, **settings):
        if self.service:
            self.service.close()
        defaults = {"webhook_url": self.webhook.url, "webhook_secret": self.webhook.secret}
        self.service = AlertService(
            self.analysis_context, AlertsConfig(**defaults | settings), DASHBOARD_URL
        )

    def generate_calls(self, call_count, version, usage, **fields):
        """Store and return periodic calls from `clock_us` on, and advance it to the last one."""
        calls = make_periodic_calls(
            self.clock_us + CALL_INTERVAL_US, call_count, version, usage, **fields
        )
        self.clock_us += call_count * CALL_INTERVAL_US
        self.store_calls(calls)
        return calls

    def store_calls(self, calls):
        assert not self.analysis_context.store.add_calls(calls).rejections

    def inject_regression(self, **fields):
        self.generate_calls(100, "v1", HEALTHY_USAGE, **fields)
        self.generate_calls(30, "v2", REGRESSED_USAGE, **fields)

    def run_evaluation(self, delay_us=0):
        self.clock_us += delay_us
        wait_until(self._run_cycle)

    def _run_cycle(self):
        """Run one cycle, and return whether every stored call is evaluated."""
        self.service.run_cycle(self.clock_us)
        return not (self.service.is_behind or self.service.is_rebuilding)

    def dispatch_due_notifications(self):
        """Run cycles for 15 s of `clock_us`, which is longer than any group wait."""
        for delay_s in (0, 5, 5, 5):
            self.run_evaluation(delay_s * SECOND_US)

    def collect_message_types(self):
        """Deliver every due notification, and return the types of all that the webhook received."""
        self.dispatch_due_notifications()
        wait_until(lambda: not self._count_pending_deliveries())
        return [message.json["type"].removeprefix("alert.") for message in self.webhook.messages]

    def get_message_data(self, index=-1):
        return self.webhook.messages[index].json["data"]

    def list_alerts(self, **labels):
        return self.service.list_alerts(CallFilter().with_labels(**labels))

    def _count_pending_deliveries(self):
        return sum(counts.pending_count for counts in self.service.get_delivery_counts().values())
