"""Records the prompt cache usage of an app's LLM calls.

Every `cachewatch` command imports this package too, so each name is loaded on first use.
"""

lazy from cachewatch.api import flush, instrument, record
lazy from cachewatch.feature_scope import feature
lazy from cachewatch.span_processor import CacheSpanProcessor

__all__ = ["CacheSpanProcessor", "feature", "flush", "instrument", "record"]
