"""Glob patterns over label values, for routes and mutes."""

from fnmatch import fnmatchcase


def matches_label(label: str | None, pattern: str) -> bool:
    # A label such as "/chat/[id]" must match itself, although it also parses as a glob pattern.
    return label == pattern or fnmatchcase(label or "", pattern)
