"""The inputs of every analysis: the stored calls, the prices and the cache rules."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

from cachewatch.cache_rules import CacheRule, CacheRules
from cachewatch_analysis.prices import PriceResolver
from cachewatch_ingest.store import CallStore


@dataclass(frozen=True, eq=False)
class AnalysisContext:
    store: CallStore
    prices: PriceResolver = field(default_factory=PriceResolver)
    rules: CacheRules = field(default_factory=CacheRules)
    #: One lock per materialized view, so that only one thread updates it at a time.
    locks: defaultdict[str, threading.RLock] = field(
        default_factory=lambda: defaultdict(threading.RLock), init=False
    )

    def get_cache_rule(self, provider: str, model: str) -> CacheRule:
        """Return the cache rule of `model`, or of the model that it is an alias for."""
        return self.rules.get_rule(provider, self.prices.resolve_model_alias(model))
