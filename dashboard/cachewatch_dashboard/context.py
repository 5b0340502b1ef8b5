"""The services and settings that the server passes to the dashboard."""

from dataclasses import dataclass
from pathlib import Path

from cachewatch_alerts.service import AlertService
from cachewatch_analysis.query_context import AnalysisContext


@dataclass(frozen=True)
class DashboardContext:
    analysis_context: AnalysisContext
    alert_service: AlertService
    spool_directory: Path
    server_url: str  # The endpoint that apps send their calls to.
    is_simulated: bool
