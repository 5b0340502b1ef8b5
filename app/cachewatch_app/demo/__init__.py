"""Simulated providers and traffic for `cachewatch demo`."""
