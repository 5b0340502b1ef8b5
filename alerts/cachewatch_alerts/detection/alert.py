"""The detector's output: alerts and their state transitions."""

from typing import Literal

import msgspec
import xxhash
from msgspec import Struct

from cachewatch.call import Call

type AlertKind = Literal["drop", "waste", "telemetry"]
type WasteKind = Literal["costs_more", "never_cached"]


class Alert(
    Struct,
    frozen=True,
    kw_only=True,
    rename={"affected_call_count": "affected_calls", "waste_kind": "waste"},
):
    """One incident in one feature. A metric is None if it is unknown or the model has no price."""

    id: str  # Deterministic: the same calls produce the same id.
    kind: AlertKind
    service: str
    feature: str
    environment: str | None
    version: str | None
    previous_version: str | None  # None unless the incident began with a deploy.
    began_us: int  # The start of the first affected call.
    fired_us: int  # The end of the call that triggered the alert.
    resolved_us: int | None = None
    ratio_before: float | None = None
    ratio_after: float | None = None
    affected_call_count: int = 0
    lost_usd_per_day: float | None = None
    lost_usd: float | None = None  # The total extra cost so far.
    waste_kind: WasteKind | None = None


class AlertEvent(Struct, frozen=True):
    transition: Literal["fired", "resolved"]
    alert: Alert


def create_alert(
    kind: AlertKind,
    triggering_call: Call,
    *,
    began_us: int,
    version: str | None,
    previous_version: str | None = None,
    waste_kind: WasteKind | None = None,
) -> Alert:
    labels = (triggering_call.service, triggering_call.environment, triggering_call.feature)
    identity = msgspec.json.encode((kind, waste_kind, *labels, version, began_us))
    return Alert(
        id=xxhash.xxh3_64_hexdigest(identity)[:12],
        kind=kind,
        service=triggering_call.service,
        feature=triggering_call.feature,
        environment=triggering_call.environment,
        version=version,
        previous_version=previous_version,
        began_us=began_us,
        fired_us=triggering_call.end_us,
        waste_kind=waste_kind,
    )
