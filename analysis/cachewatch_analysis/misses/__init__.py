"""Cache miss analysis: the classification of each call, and the findings that aggregate them."""

from cachewatch_analysis.misses.findings import (
    query_cause_buckets,
    query_miss_findings,
    query_recoverable_costs,
)
from cachewatch_analysis.misses.materialization import refresh_classifications
from cachewatch_analysis.misses.prompt_inspection import (
    query_prompt_breakdown,
    query_prompt_changes,
    query_reuse_intervals,
)
from cachewatch_analysis.misses.results import (
    MISS_CAUSES,
    BlockChange,
    MissCause,
    MissCauseBucket,
    MissFinding,
    PromptBreakdown,
    PromptBreakdownBlock,
    RecoverableCost,
    ReuseIntervals,
)

__all__ = [
    "MISS_CAUSES",
    "BlockChange",
    "MissCause",
    "MissCauseBucket",
    "MissFinding",
    "PromptBreakdown",
    "PromptBreakdownBlock",
    "RecoverableCost",
    "ReuseIntervals",
    "query_cause_buckets",
    "query_miss_findings",
    "query_prompt_breakdown",
    "query_prompt_changes",
    "query_recoverable_costs",
    "query_reuse_intervals",
    "refresh_classifications",
]
