"""Notification bodies: their content, size limits, and escaping of labels."""

import json
from html import unescape
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from cachewatch.call import MINUTE_US
from cachewatch.limits import MAX_LABEL_CHARS
from cachewatch_alerts.detection import Alert
from cachewatch_alerts.notification.formatting import build_message
from cachewatch_alerts.notification.notifiers.slack import SlackNotifier
from cachewatch_alerts.notification.notifiers.webhook import WebhookNotifier
from cachewatch_alerts.notification.policy import Notification
from cachewatch_alerts.storage.models import AlertExplanation, AlertRecord
from tests.alerts.harness import DASHBOARD_URL
from tests.support.calls import NOON_US
from tests.support.destinations import find_slack_violations

UNUSED_URL = SecretStr("http://127.0.0.1/unused")
build_slack_body = SlackNotifier(UNUSED_URL).build_body
build_webhook_body = WebhookNotifier(UNUSED_URL, secret=None).build_body

MARKUP = "<!channel> <https://x.example|y> *b* `c` @here & :fire:\n# h"
LABEL_STRATEGY = st.one_of(
    st.text(min_size=1, max_size=80),
    st.builds(str.__mul__, st.sampled_from('&<>😀é"\n'), st.integers(1, MAX_LABEL_CHARS)),
)


def make_record(label="reply", index=0, cost_usd=10.0, **fields):
    labels = dict.fromkeys(
        ("service", "feature", "environment", "version", "previous_version"), label
    )
    defaults = {"kind": "drop", "began_us": NOON_US, "fired_us": NOON_US, "ratio_before": 0.9}
    alert = Alert(
        id=f"a{index}", lost_usd_per_day=cost_usd, lost_usd=cost_usd, **labels | defaults | fields
    )
    explanation = AlertExplanation("prefix_changed", f"Tool {label} differs.", f"Fix {label}.")
    return AlertRecord(id=alert.id, alert=alert, last_active_us=NOON_US, explanation=explanation)


def make_message(records, reason="fired"):
    return build_message(Notification(reason, records), DASHBOARD_URL, NOON_US)


def list_texts(payload, text_type):
    text_objects = [
        text_object
        for block in payload["blocks"]
        for text_object in [block.get("text"), *block.get("fields", ()), *block.get("elements", ())]
    ]
    return [
        text_object["text"]
        for text_object in text_objects
        if text_object and text_object["type"] == text_type
    ]


@given(
    LABEL_STRATEGY,
    st.sampled_from([1, 2, 15]),
    st.sampled_from(["drop", "waste", "telemetry"]),
    st.sampled_from(["fired", "updated", "reminder", "resolved"]),
)
def test_slack_body_is_within_limits_for_any_label(label, alert_count, kind, reason):
    records = [make_record(label, index, kind=kind) for index in range(alert_count)]
    payload = json.loads(build_slack_body(make_message(records, reason)))
    assert find_slack_violations(payload) == []
    assert not set("<>\n") & set("".join([payload["text"], *list_texts(payload, "plain_text")]))


@pytest.mark.parametrize("alert_count", [1, 3])
def test_slack_body_shows_markup_in_label_as_plain_text(alert_count):
    records = [make_record(MARKUP, index) for index in range(alert_count)]
    payload = json.loads(build_slack_body(make_message(records)))
    assert payload["mrkdwn"] is False
    assert any(
        MARKUP.replace("\n", " ") in unescape(text) for text in list_texts(payload, "plain_text")
    )
    for fragment in ("<!channel", "<https://x", "*b*", "`c`", "@here"):
        assert fragment not in "".join(list_texts(payload, "mrkdwn"))
    link = next(text for text in list_texts(payload, "mrkdwn") if "/feature?" in text)
    query = parse_qs(urlsplit(unescape(link[1:].partition("|")[0])).query)
    assert query["feature"] == query["service"] == [MARKUP]


@pytest.mark.parametrize("feature_prefix", ["feature", "&" * 1000])
def test_thousand_features_fit_size_limits_with_highest_cost_first(feature_prefix):
    message = make_message(
        [
            make_record(index=index, cost_usd=index, feature=f"{feature_prefix}-{index}")
            for index in range(1000)
        ]
    )
    slack_body, webhook_body = build_slack_body(message), build_webhook_body(message)
    assert find_slack_violations(json.loads(slack_body)) == [] and len(slack_body) < 16_000
    assert b"1,000 features" in slack_body and b"$499,500 per day" in slack_body
    data = json.loads(webhook_body)["data"]
    assert len(webhook_body) <= 20_000 and data["alert_count"] == 1000
    assert data["alerts"][0]["feature"] == f"{feature_prefix}-999"


def test_webhook_payload_has_documented_keys_and_values():
    labels = {"service": "shop", "environment": "prod", "version": "v2", "previous_version": "v1"}
    record = make_record(ratio_after=0.1, fired_us=NOON_US + MINUTE_US, **labels)
    query = "service=shop&environment=prod&feature=reply&since=2026-12-07T11:00:00Z"
    url = f"{DASHBOARD_URL}/feature?{query}"
    assert json.loads(build_webhook_body(make_message([record]))) == {
        "type": "alert.fired",
        "timestamp": "2026-12-07T12:00:00+00:00",
        "data": {
            "summary": "Release v2 broke the prompt cache of reply (service shop, prod, "
            "version v1 → v2). Hit ratio: 90% → 10%. Extra cost: $10.00 per day.",
            "url": url,
            "lost_usd_per_day": 10.0,
            "lost_usd": 10.0,
            "alert_count": 1,
            "alerts": [
                {
                    "kind": "drop",
                    "service": "shop",
                    "feature": "reply",
                    "version": "v2",
                    "fired_at": "2026-12-07T12:01:00+00:00",
                    "resolved_at": None,
                    "ratio_before": 0.9,
                    "ratio_after": 0.1,
                    "lost_usd_per_day": 10.0,
                    "cause": "prefix_changed",
                    "id": "a0",
                    "status": "open",
                    "environment": "prod",
                    "previous_version": "v1",
                    "began_at": "2026-12-07T12:00:00+00:00",
                    "affected_calls": 0,
                    "lost_usd": 10.0,
                    "where": None,
                    "change": None,
                    "explanation": "Tool reply differs.",
                    "fix": "Fix reply.",
                    "url": url,
                }
            ],
        },
    }


def test_total_cost_reports_unpriced_features():
    unpriced_record = make_record(index=1, cost_usd=None)
    summary = make_message([make_record(cost_usd=12.5), unpriced_record]).summary
    assert "at least $12.50 per day (the cost of 1 feature is unknown)" in summary
    assert "$" not in make_message([make_record(cost_usd=None), unpriced_record]).summary


def test_headline_without_deploy_names_no_version():
    assert make_message([make_record(previous_version=None)]).headline == (
        "The prompt cache of reply regressed, with no deploy detected"
    )
