"""Comparison of the cache performance of two versions."""
