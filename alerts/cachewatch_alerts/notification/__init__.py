"""Routing of notifications to destinations, and their delivery with retries."""
