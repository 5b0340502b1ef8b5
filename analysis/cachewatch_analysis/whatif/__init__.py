"""Cache replay: what the same calls would have cost with a different cache configuration."""

from cachewatch_analysis.whatif.results import ReplayFidelity, WhatIfResult, WhatIfScenario
from cachewatch_analysis.whatif.scenario_comparison import (
    PAGE_MAX_REPLAYED_CALLS,
    compare_scenarios,
)

__all__ = [
    "PAGE_MAX_REPLAYED_CALLS",
    "ReplayFidelity",
    "WhatIfResult",
    "WhatIfScenario",
    "compare_scenarios",
]
