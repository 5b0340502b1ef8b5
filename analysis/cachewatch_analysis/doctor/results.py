"""The results of the diagnostics. Text may contain label values, and is never markup."""

from typing import Literal

from msgspec import Struct

from cachewatch.call import UNKNOWN


class SourceSummary(Struct, frozen=True):
    """The examined calls of one service whose stored record came from one source."""

    service: str
    source: str
    call_count: int
    unreported_call_count: int
    unpriced_call_count: int
    fingerprinted_call_count: int
    last_call_us: int


class DiagnosticProblem(Struct, frozen=True, kw_only=True):
    kind: str
    severity: Literal["problem", "advice"] = "problem"  # With advice, totals are still correct.
    service: str | None = None
    call_count: int | None = None
    last_seen_us: int | None = None
    summary: str
    fix: str
    snippet: str | None = None  # Code or settings for the user to copy.

    @property
    def service_label(self) -> str | None:
        """None for a problem that is not specific to one service."""
        if not self.service:
            return None
        return "no service name" if self.service == UNKNOWN else f"service {self.service}"


class DiagnosticReport(Struct, frozen=True):
    call_count: int
    unreported_call_count: int
    unpriced_call_count: int
    last_call_us: int | None
    examined_call_count: int  # The latest calls, which `source_summaries` and most problems cover.
    spool_bytes: int
    source_summaries: list[SourceSummary]
    problems: list[DiagnosticProblem]
