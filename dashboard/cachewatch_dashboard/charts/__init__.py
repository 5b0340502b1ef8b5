"""Plotly charts. All colours are mid-tones, so that they work in the light and dark themes."""
