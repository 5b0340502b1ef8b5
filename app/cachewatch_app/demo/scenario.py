"""The demo's services, their features, and one week of their deploys."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, Literal


class DemoFault(Enum):
    TIMESTAMP_IN_PREFIX = auto()
    TOOLS_SHUFFLED = auto()


@dataclass(frozen=True)
class DemoDeploy:
    hours_ago: float
    version: str
    prompt_revision: int = 0  # A new value is a harmless edit of all of the service's prompts.
    fault: DemoFault | None = None
    regressed_feature: str | None = None


@dataclass(frozen=True, kw_only=True)
class DemoFeature:
    service: str
    name: str
    provider: str
    model: str
    api: Literal["messages", "chat", "responses"]
    conversations_per_hour: float
    system_tokens: int
    turn_count_range: tuple[int, int] = (1, 1)
    turn_gap_range_s: tuple[int, int] = (25, 110)
    message_tokens: int = 150
    tool_names: tuple[str, ...] = ()
    ttl: str | None = None  # Of the cache breakpoints in the static prefix. None sends none.
    miss_rate: float = 0.0
    unreported_rate: float = 0.0


WEEK_HOURS: Final = 7 * 24

DEPLOYS_BY_SERVICE: Final = {
    "helpdesk": (
        DemoDeploy(WEEK_HOURS, "v38"),
        DemoDeploy(131, "v39"),
        DemoDeploy(97, "v40", prompt_revision=1),
        DemoDeploy(54, "v41", prompt_revision=1),
        DemoDeploy(
            22,
            "v42",
            prompt_revision=1,
            fault=DemoFault.TIMESTAMP_IN_PREFIX,
            regressed_feature="support-reply",
        ),
    ),
    "devtools": (
        DemoDeploy(WEEK_HOURS, "2.6.0"),
        DemoDeploy(140, "2.7.0"),
        DemoDeploy(109, "2.8.0", fault=DemoFault.TOOLS_SHUFFLED, regressed_feature="code-review"),
        DemoDeploy(99, "2.7.0"),
        DemoDeploy(70, "2.8.1", prompt_revision=1),
    ),
    "storefront": (
        DemoDeploy(WEEK_HOURS, "a41f9c2"),
        DemoDeploy(120, "7be03d8", prompt_revision=1),
        DemoDeploy(77, "c95e1a7", prompt_revision=1),
        DemoDeploy(35, "3d62fb4", prompt_revision=2),
    ),
}

FEATURES: Final = (
    # Regressed in the last deploy.
    DemoFeature(
        service="helpdesk",
        name="support-reply",
        provider="anthropic",
        model="claude-opus-4-5",
        api="messages",
        conversations_per_hour=7,
        system_tokens=32_000,
        turn_count_range=(2, 6),
        tool_names=("find_order", "issue_refund", "track_parcel", "search_articles", "escalate"),
        ttl="1h",
    ),
    # Sends no cache breakpoint, so its long prefix is never cached.
    DemoFeature(
        service="helpdesk",
        name="ticket-triage",
        provider="anthropic",
        model="claude-sonnet-4-5",
        api="messages",
        conversations_per_hour=12,
        system_tokens=14_000,
        message_tokens=400,
    ),
    # Regressed in the middle of the week, and was rolled back.
    DemoFeature(
        service="devtools",
        name="code-review",
        provider="anthropic",
        model="claude-sonnet-4-5",
        api="messages",
        conversations_per_hour=2,
        system_tokens=22_000,
        turn_count_range=(4, 9),
        turn_gap_range_s=(15, 45),
        message_tokens=900,
        tool_names=("read_file", "search_code", "list_changes", "run_tests", "blame", "comment"),
        ttl="1h",
    ),
    # Called about every 12 minutes, with the 5m TTL.
    DemoFeature(
        service="devtools",
        name="runbook-answers",
        provider="anthropic",
        model="claude-opus-4-5",
        api="messages",
        conversations_per_hour=5,
        system_tokens=48_000,
        ttl="5m",
    ),
    DemoFeature(
        service="storefront",
        name="product-search",
        provider="openai",
        model="gpt-4.1",
        api="chat",
        conversations_per_hour=11,
        system_tokens=7_000,
        message_tokens=600,
        miss_rate=0.03,
        unreported_rate=0.02,
    ),
    DemoFeature(
        service="storefront",
        name="shopping-assistant",
        provider="openai",
        model="gpt-5.6",
        api="responses",
        conversations_per_hour=3,
        system_tokens=16_000,
        turn_count_range=(2, 5),
        tool_names=("search_catalogue", "check_stock", "add_to_basket"),
        ttl="30m",
    ),
    # Self-hosted, so no price is known for it.
    DemoFeature(
        service="storefront",
        name="review-digest",
        provider="vllm",
        model="acme-digest-8b",
        api="chat",
        conversations_per_hour=4,
        system_tokens=2_500,
        message_tokens=700,
    ),
)
