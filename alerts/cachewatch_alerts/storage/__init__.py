"""Stored alert, mute and delivery documents, and their tables."""
