import os

import pytest

import cachewatch
from tests.collector.hook.instrumented_app import InstrumentedApp, read_spooled_calls
from tests.support.mock_provider import MockProvider


@pytest.fixture
def provider():
    with MockProvider() as mock_provider:
        yield mock_provider


@pytest.fixture
def recorded_calls(tmp_path, monkeypatch):
    """Instrument this process, and yield a function that returns the calls recorded so far."""
    for name in [name for name in os.environ if name.startswith(("CACHEWATCH_", "OTEL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CACHEWATCH_DATA", str(tmp_path / "data"))
    cachewatch.instrument()

    def flush_and_read_calls():
        assert cachewatch.flush(60)
        return read_spooled_calls(tmp_path / "data")

    yield flush_and_read_calls
    cachewatch.flush(60)


@pytest.fixture
def app(tmp_path):
    instrumented_app = InstrumentedApp(tmp_path)
    yield instrumented_app
    instrumented_app.close()
