"""Evaluation of stored calls into alerts and their causes, live or as a replay."""
