"""Accuracy of the detector on simulated services and real traces, compared with simple rules."""
