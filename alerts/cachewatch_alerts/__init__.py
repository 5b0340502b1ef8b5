"""Detection of cache regressions, the alert lifecycle, and notifications."""
