"""Simulated requests, labelled with the cause of their cache misses."""
