"""The entry point through which `opentelemetry-instrument` starts cachewatch."""

from cachewatch.api import instrument


class Instrumentor:
    def instrument(self, **_options: object) -> None:
        instrument()
