"""A Playwright wrapper for the dashboard's pages."""

import csv
import io
import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.processes import TIMEOUT_S

expect.set_options(timeout=TIMEOUT_S * 1000)


class DashboardTab:
    """A browser tab that records page errors and non-loopback requests in `errors`."""

    def __init__(self, browser_context):
        self.page = browser_context.new_page()
        self.page.set_default_timeout(TIMEOUT_S * 1000)
        self.errors = []
        self.page.on("request", lambda request: self._record_external_request(request.url))
        self.page.on("websocket", lambda socket: self._record_external_request(socket.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", self._record_console_error)

    def open_url(self, url):
        self.page.goto(url)
        return self.wait_for_page(urlsplit(url).path.strip("/") or "overview")

    def navigate_to(self, title):
        self.page.locator(".st-key-nav").get_by_role("link", name=title).click()
        return self.wait_for_page(title.lower())

    def wait_for_page(self, path):
        """Wait until the page at `path` has rendered, and return the locator of its body."""
        body = self.page.locator(f".st-key-page-{path}")
        expect(body.or_(self.page.get_by_test_id("stAlert")).first).to_be_visible()
        expect(self.page.get_by_test_id("stApp")).to_have_attribute(
            "data-test-script-state", "notRunning"
        )
        assert self.page.get_by_test_id("stAlert").count() == 0, f"page {path} raised an error"
        return body

    def get_tile_value(self, name):
        return self.page.locator(f".tile:has(.name:text-is('{name}')) .value")

    def get_chart_traces(self, chart_key):
        plot = self.page.locator(f".st-key-chart-{chart_key} .js-plotly-plot")
        expect(plot.locator(".main-svg").first).to_be_visible()
        return {trace.get("name"): trace for trace in plot.evaluate("plot => plot.data")}

    def download_csv(self, table_name):
        """Return the header and the rows of the table's CSV file. Each row is a dict."""
        with self.page.expect_download() as download:
            self.page.locator(f".st-key-csv-{table_name} button").click()
        reader = csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))
        return reader.fieldnames, list(reader)

    def _record_external_request(self, url):
        if urlsplit(url).hostname not in (None, "127.0.0.1"):
            self.errors.append(url)

    def _record_console_error(self, message):
        # Streamlit probes the page's path for its base path first, which logs a harmless 404.
        if message.type == "error" and "/_stcore/" not in message.location["url"]:
            self.errors.append(message.text)


@pytest.fixture
def dashboard_tab(browser):
    viewport = {"width": 1366, "height": 900}
    with closing(browser.new_context(viewport=viewport, timezone_id="Asia/Tokyo")) as context:
        tab = DashboardTab(context)
        yield tab
        assert tab.errors == []


def post_call_log(server, lines):
    server.http.post("/v1/calls", content="\n".join(map(json.dumps, lines))).raise_for_status()
