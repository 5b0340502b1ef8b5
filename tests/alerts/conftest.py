import pytest

from tests.alerts.harness import AlertHarness
from tests.support.destinations import SlackMock, WebhookMock


@pytest.fixture
def slack():
    with SlackMock() as mock:
        yield mock


@pytest.fixture
def webhook():
    with WebhookMock() as mock:
        yield mock


@pytest.fixture
def alert_harness(analysis_context, webhook):
    harness = AlertHarness(analysis_context, webhook)
    yield harness
    harness.service.close()
