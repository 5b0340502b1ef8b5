"""Detection of cache regressions, waste and missing telemetry from calls and their timestamps."""

from cachewatch_alerts.detection.alert import Alert, AlertEvent, AlertKind, WasteKind
from cachewatch_alerts.detection.detector import AlertDetector

__all__ = ["Alert", "AlertDetector", "AlertEvent", "AlertKind", "WasteKind"]
