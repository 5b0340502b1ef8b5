"""Components that the pages are composed of."""
