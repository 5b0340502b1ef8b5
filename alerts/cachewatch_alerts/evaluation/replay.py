"""A replay of stored calls through the detectors, without notifications or writes."""

from msgspec.structs import replace

from cachewatch.dimensions import ALERT_LABELS
from cachewatch_alerts.evaluation.call_cursor import RAW_TIME_READER
from cachewatch_alerts.evaluation.cause_analysis import find_cause
from cachewatch_alerts.evaluation.series_detectors import SeriesDetectors
from cachewatch_alerts.storage.models import (
    AlertRecord,
    AlertView,
    is_alert_selected,
    to_alert_view,
)
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.schema import calls


def replay_calls(analysis_context: AnalysisContext, call_filter: CallFilter) -> list[AlertView]:
    """Return the alerts that match `call_filter`, ordered by `fired_us`."""
    # Earlier calls and other versions are the baseline, so they are excluded only from the result.
    label_filter = call_filter.keep_labels(*ALERT_LABELS).with_labels(version=())
    condition = replace(label_filter, since_us=None).build_condition(calls)
    detectors = SeriesDetectors(analysis_context)
    for batch in RAW_TIME_READER.read_batches(analysis_context.store, condition):
        detectors.observe_calls(batch)
    detectors.advance_idle_series(clock_lag_us_by_series={})
    records = [
        AlertRecord(
            id=snapshot.alert.id, alert=snapshot.alert, last_active_us=snapshot.last_active_us
        )
        for snapshot in detectors.take_snapshots()
        if is_alert_selected(snapshot.alert, call_filter)
    ]
    for record in records:
        if record.is_missing_cause:
            record.explanation = find_cause(analysis_context, record.alert, RAW_TIME_READER)
    return sorted(map(to_alert_view, records), key=lambda view: (view.alert.fired_us, view.id))
