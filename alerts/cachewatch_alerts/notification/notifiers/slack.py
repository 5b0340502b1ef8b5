"""Slack incoming webhooks, as Block Kit. Labels go in `plain_text`, which ignores markup."""

import re
from dataclasses import dataclass
from html import escape
from typing import Any, ClassVar, Final, Self

import msgspec
from pydantic import BaseModel, SecretStr
lazy import httpx2

from cachewatch_alerts.notification.notifier_protocol import OptionalSecretUrl
lazy from cachewatch_alerts.notification.formatting import (
    MessageItem,
    NotificationMessage,
    truncate_label,
)

type SlackBlock = dict[str, Any]

_MAX_HEADER_CHARS: Final = 150
_MAX_TEXT_CHARS: Final = 1500
# Slack also limits the total size of the blocks, so only some features are shown in detail.
_MAX_DETAILED_ITEM_COUNT: Final = 12
_MAX_DETAIL_BYTES: Final = 9000
_TRUNCATED_ENTITY_PATTERN: Final = re.compile(r"&[a-z]*$")
_ERROR_CODE_PATTERN: Final = re.compile(rb"[a-z]+(_[a-z]+){1,5}")


class SlackSettings(BaseModel):
    slack_webhook_url: OptionalSecretUrl = None


@dataclass(frozen=True)
class SlackNotifier:
    name: ClassVar[str] = "slack"
    settings_model: ClassVar[type[BaseModel]] = SlackSettings
    min_interval_s: ClassVar[float] = 1  # Slack's rate limit is about one message per second.
    is_unsigned: ClassVar[bool] = False

    url: SecretStr

    @classmethod
    def from_settings(cls, settings: SlackSettings, defaults: SlackSettings) -> Self | None:
        return cls(settings.slack_webhook_url) if settings.slack_webhook_url else None

    def build_body(self, message: NotificationMessage) -> bytes:
        return msgspec.json.encode(
            {
                "text": _escape_text(message.summary, _MAX_TEXT_CHARS),
                "blocks": _build_blocks(message),
                "mrkdwn": False,
                "unfurl_links": False,
                "unfurl_media": False,
            }
        )

    def build_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        return {}

    def parse_error_code(self, response: httpx2.Response) -> str | None:
        body = next(response.iter_raw(64), b"").strip()
        return body.decode() if _ERROR_CODE_PATTERN.fullmatch(body) else None


def _build_blocks(message: NotificationMessage) -> list[SlackBlock]:
    blocks = [
        {"type": "header", "text": _build_plain_text(message.headline, _MAX_HEADER_CHARS)},
        _build_context(_build_plain_text(message.scope)),
    ]
    if len(message.items) == 1:
        blocks += _build_single_feature_blocks(message.items[0])
    elif message.items:
        blocks += _build_multi_feature_blocks(message)
    if message.note:
        blocks.append(_build_section(message.note))
    blocks.append({"type": "section", "text": _build_link(message.url, "Open the dashboard")})
    if len(message.items) == 1 and message.reason != "resolved":
        mute_hint = f"To mute this alert: `cachewatch alerts mute {message.items[0].view.id}`"
        blocks.append(_build_context(_build_mrkdwn(mute_hint)))
    return blocks


def _build_single_feature_blocks(item: MessageItem) -> list[SlackBlock]:
    fields = [_build_mrkdwn(f"*{name}*\n{value}") for name, value in item.metrics]
    return [{"type": "section", "fields": fields}, *map(_build_section, item.advice_lines)]


def _build_multi_feature_blocks(message: NotificationMessage) -> list[SlackBlock]:
    blocks: list[SlackBlock] = []
    if message.cost_text:
        blocks.append({"type": "section", "text": _build_mrkdwn(f"*{message.cost_text}*")})
    included_advice: set[str] = set()
    detailed_count = 0
    for item in message.items[:_MAX_DETAILED_ITEM_COUNT]:
        if len(msgspec.json.encode(blocks)) > _MAX_DETAIL_BYTES:
            break
        metrics_text = ", ".join(f"{name.lower()} {value}" for name, value in item.metrics)
        new_advice = [line for line in item.advice_lines if line not in included_advice]
        included_advice.update(new_advice)
        link = _build_link(item.url, "Open this feature")
        blocks.append(_build_section(f"{truncate_label(item.view.alert.feature)}: {metrics_text}"))
        blocks.append(_build_context(*map(_build_plain_text, new_advice), link))
        detailed_count += 1
    if remaining_items := message.items[detailed_count:]:
        names = ", ".join(truncate_label(item.view.alert.feature) for item in remaining_items)
        blocks.append(_build_section(f"And {len(remaining_items):,} more: {names}"))
    return blocks


def _build_section(text: str) -> SlackBlock:
    return {"type": "section", "text": _build_plain_text(text)}


def _build_context(*elements: SlackBlock) -> SlackBlock:
    return {"type": "context", "elements": elements}


def _build_plain_text(text: str, max_chars: int = _MAX_TEXT_CHARS) -> SlackBlock:
    return {"type": "plain_text", "text": _escape_text(text, max_chars), "emoji": False}


def _build_mrkdwn(trusted_text: str) -> SlackBlock:
    return {"type": "mrkdwn", "text": trusted_text, "verbatim": True}


def _build_link(url: str, label: str) -> SlackBlock:
    return _build_mrkdwn(f"<{escape(url, quote=False)}|{label}>")


def _escape_text(text: str, max_chars: int) -> str:
    """Escape `text` as one line of at most `max_chars` UTF-16 units; an emoji can take two."""
    one_line = "".join(char if char.isprintable() else " " for char in text[: max_chars + 1])
    utf16_bytes = escape(one_line, quote=False).encode("utf-16-le")
    if len(utf16_bytes) <= 2 * max_chars:
        return utf16_bytes.decode("utf-16-le")
    truncated_text = utf16_bytes[: 2 * (max_chars - 1)].decode("utf-16-le", "ignore")
    return _TRUNCATED_ENTITY_PATTERN.sub("", truncated_text) + "…"
