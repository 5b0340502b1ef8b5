"""The queries and calculations for the dashboard pages."""
