"""Simulated services and real traces, labelled for testing regression detection."""
