"""Dashboard pages in Chromium, against real servers. Any non-loopback request fails the test."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, quote, urlsplit

from playwright.sync_api import expect

from cachewatch_analysis.formatting import format_percent, format_usd
from tests.dashboard.conftest import post_call_log
from tests.support.calls import make_log_line
from tests.support.destinations import SlackMock
from tests.support.processes import wait_until

# A label with spreadsheet, Markdown, HTML, LaTeX, Streamlit, Plotly and URL syntax.
MARKUP_LABEL = "=cmd() ![x](http://127.0.0.1:9/x) <b>$a$ :red[x] &%{y}+#"
# By page path and table name. Users' scripts read these, so they must not follow column titles.
EXPECTED_CSV_HEADERS = {
    "": {
        "features": "Feature,Service,Hit ratio,Recoverable,Main cause,Saved,Input spend,Calls",
    },
    "feature": {
        "whatif": "Set-up,Hit ratio,Input cost,Would save",
        "prompts": "Prompt hash,First seen,Last seen,Calls,Reads per write,Hit ratio",
        "calls": "Time,Version,Model,Read,Written,Uncached,Hit ratio,Input cost,First token (ms),"
        "Status,Prompt hash,Id",
    },
    "releases": {
        "comparison": "Feature,Service,Environment,Verdict,Old ratio,New ratio,Change,Lost a day,"
        "Old calls,New calls",
        "releases": "Version,Service,First call,Last call,Calls",
    },
    "misses": {
        "findings": "service,feature,cause,where,change,place,calls,missed_tokens,lost_usd,"
        "lost_usd_per_day,sentence,fix",
    },
    "alerts": {
        "alerts": "kind,service,feature,version,fired_at,resolved_at,ratio_before,ratio_after,"
        "lost_usd_per_day,cause,id,status,environment,previous_version,began_at,affected_calls,"
        "lost_usd,where,change,explanation,fix,deliveries",
    },
    "setup": {
        "sources": "Service,Source,Calls,Unreported,Unpriced,Fingerprinted,Last call",
    },
}


def make_version_log_lines(version, age_s, cache_read_tokens, **fields):
    """Return 20 unpriced calls that span 10 seconds, starting `age_s` seconds ago."""
    usage = {
        "prompt_tokens": 2000,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": cache_read_tokens},
    }
    start_time = datetime.now(UTC) - timedelta(seconds=age_s)
    return [
        make_log_line(
            time=(start_time + timedelta(seconds=index / 2)).isoformat(),
            version=version,
            usage=usage,
            provider="llamacpp",
            model="model.gguf",
            **fields,
        )
        for index in range(20)
    ]


def test_demo_pages_show_the_regression_and_match_command_output(cli_runner, dashboard_tab):
    demo = cli_runner.start_server("--no-browser", command="demo")
    page = dashboard_tab.page
    body = dashboard_tab.open_url(f"{demo.url}/?since=all")
    expect(body).to_contain_text("Release v42 broke the prompt cache of support-reply")
    total = demo.get_report()["total"]
    findings = cli_runner.run_json("why", CACHEWATCH_DATA=str(demo.data_directory))["findings"]
    recoverable_usd = sum(
        finding["lost_usd"] or 0 for finding in findings if finding["cause"] != "first_use"
    )
    for tile_name, expected_text in {
        "Hit ratio": format_percent(total["hit_ratio"]),
        "Savings": format_usd(total["saved_usd"]),
        "Input cost": format_usd(total["input_cost_usd"]),
        "Recoverable cost": format_usd(recoverable_usd),
    }.items():
        expect(dashboard_tab.get_tile_value(tile_name)).to_have_text(expected_text)
    assert "v42" in dashboard_tab.get_chart_traces("hit-ratio")["Deploy"]["text"]
    cache_read_trace = dashboard_tab.get_chart_traces("tokens")["Cache read"]
    assert sum(filter(None, cache_read_trace["y"])) == total["cache_read_tokens"]
    _, rows = dashboard_tab.download_csv("features")
    assert [row["Saved"] for row in rows if row["Feature"] == "review-digest"] == [""]
    assert sum(int(row["Calls"]) for row in rows) == total["calls"]
    expect(page.get_by_role("button", name="Deploy")).to_have_count(0)

    page.locator("#features").get_by_role("link", name="support-reply").click()
    body = dashboard_tab.wait_for_page("feature")
    for card_title in (
        "Prompt hashes",
        "Time to first token",
        "Prefix reuse intervals",
        "What if",
        "Recent calls",
    ):
        expect(body).to_contain_text(card_title)
    for title, expected_texts in {
        "Releases": ("v42 broke the prompt cache of support-reply", "timestamp"),
        "Misses": ("Prefix differs between calls", "First difference in", "Cache breakpoint"),
        "Alerts": ("1 open",),
        "Setup": ("Unreported", "Sources"),
    }.items():
        body = dashboard_tab.navigate_to(title)
        for text in expected_texts:
            expect(body).to_contain_text(text)
        expect(page.get_by_text("Simulated data")).to_be_visible()
        assert parse_qs(urlsplit(page.url).query)["feature"] == ["support-reply"]
    dashboard_tab.navigate_to("Overview")
    urls = page.locator(".cw a").evaluate_all("links => links.map(a => a.getAttribute('href'))")
    assert urls and all(url.startswith(("./", "?")) for url in urls)

    assert_csv_headers_are_stable(demo, dashboard_tab)


def assert_csv_headers_are_stable(demo, dashboard_tab):
    for path, expected_headers in EXPECTED_CSV_HEADERS.items():
        body = dashboard_tab.open_url(f"{demo.url}/{path}?feature=support-reply")
        expect(body.get_by_test_id("stDownloadButton")).to_have_count(len(expected_headers))
        for table_name, expected_header in expected_headers.items():
            header, _ = dashboard_tab.download_csv(table_name)
            assert header == expected_header.split(",")


def test_empty_dashboard_confirms_first_call_and_refreshes_with_filters(cli_runner, dashboard_tab):
    # The dashboard must override the user's own Streamlit settings.
    streamlit_directory = cli_runner.working_directory / ".streamlit"
    streamlit_directory.mkdir()
    (streamlit_directory / "config.toml").write_text(
        '[browser]\ngatherUsageStats = true\n[client]\ntoolbarMode = "developer"\n'
        '[logger]\nlevel = "debug"\n[server]\nbaseUrlPath = "mine"\n'
    )
    server = cli_runner.start_server(
        HOME=str(cli_runner.working_directory), CACHEWATCH_TOKEN="a-secret-token-for-tests"
    )
    server.http.headers["authorization"] = "Bearer a-secret-token-for-tests"
    page = dashboard_tab.page
    body = dashboard_tab.open_url(f"{server.url}/?token=a-secret-token-for-tests")
    expect(body).to_contain_text(f'endpoint="{server.url}"')
    assert "a-secret-token" not in page.content()

    post_call_log(server, [make_log_line(), make_log_line(feature="other", usage=None)])
    expect(page.get_by_text("Your first call was received.")).to_be_visible()
    expect(dashboard_tab.get_tile_value("Hit ratio")).to_have_text("80.0%")
    expect(body).to_contain_text(
        "Of 2 calls, 1 without cache token counts is excluded from tokens and costs."
    )
    trace = dashboard_tab.get_chart_traces("hit-ratio")["All features"]
    points = zip(trace["x"], trace["y"], trace["marker"]["size"], strict=True)
    [(local_time, symbol_size)] = [(x, size) for x, y, size in points if y is not None]
    assert local_time.startswith("2026-12-07T21:0")  # 12:00 UTC in Asia/Tokyo.
    assert symbol_size > 0

    page.locator(".st-key-url-feature input").click()
    page.get_by_role("option", name="reply").click()
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile(r"\?feature=reply$"))
    post_call_log(
        server, [make_log_line(usage={"input_tokens": 10_000, "cache_read_input_tokens": 0})]
    )
    expect(dashboard_tab.get_tile_value("Hit ratio")).to_have_text("40.0%")
    expect(page.locator(".st-key-url-feature")).to_contain_text("reply")
    assert "GET /" not in server.log_path.read_text()

    dashboard_tab.open_url(
        f"{server.url}/misses?since=soon&until=2026-12-07T21:30:00+09:00&service=nobody"
    )
    expect(page.get_by_text("The URL parameter “since” was ignored")).to_be_visible()
    expect(page.get_by_text("No calls match these filters.")).to_be_visible()
    expect(page.get_by_text("“until” was ignored")).to_have_count(0)


def test_setup_page_labels_problem_without_service_name(cli_runner, dashboard_tab):
    server = cli_runner.start_server()
    post_call_log(server, [make_log_line(service=None, usage=None), make_log_line(usage=None)])
    body = dashboard_tab.open_url(f"{server.url}/setup")
    expect(body).to_contain_text("Problem no service name")
    expect(body).to_contain_text("Problem service shop")


def test_alert_link_shows_unpriced_regression_and_escapes_labels(cli_runner, dashboard_tab):
    page = dashboard_tab.page
    labels = dict.fromkeys(("feature", "service", "prompt_hash"), MARKUP_LABEL)
    with SlackMock() as slack:
        server = cli_runner.start_server(CACHEWATCH_SLACK_WEBHOOK_URL=slack.url)
        post_call_log(
            server,
            make_version_log_lines("<i>1", age_s=40, cache_read_tokens=1990, **labels)
            + make_version_log_lines("<i>2", age_s=25, cache_read_tokens=0, **labels),
        )
        [message] = slack.wait_for_messages(1)
        url = re.search(rf'{server.url}/feature[^"|>]+', message.text)[0].replace("&amp;", "&")

        body = dashboard_tab.open_url(url)
        expect(body.get_by_role("heading", level=1)).to_have_text(MARKUP_LABEL)
        expect(body).to_contain_text("Release <i>2 broke the prompt cache of =cmd()")
        for tile_name in ("Savings", "Recoverable cost", "Input cost"):
            expect(dashboard_tab.get_tile_value(tile_name)).to_have_text("unknown")
        traces = dashboard_tab.get_chart_traces("hit-ratio").values()
        [line_trace] = [trace for trace in traces if trace["mode"] == "lines+markers"]
        ratios = [ratio for ratio in line_trace["y"] if ratio is not None]
        assert ratios[:4] == [0.995] * 4 and ratios[-4:] == [0] * 4
        expect(page.locator(".legendtext", has_text="cmd")).to_have_text(MARKUP_LABEL)
        expect(page.locator(".textpoint")).to_have_text("<i>2")
        _, rows = dashboard_tab.download_csv("prompts")
        assert rows[0]["Prompt hash"] == f"'{MARKUP_LABEL}"

        for title in ("Feature", "Releases", "Misses", "Setup", "Overview", "Alerts"):
            body = dashboard_tab.navigate_to(title)
            expect(body).to_contain_text(MARKUP_LABEL)
            expect(page.locator(".katex, img[alt=x]")).to_have_count(0)

        expect(body).to_contain_text("Delivered Notification (alert fired) to slack")
        page.get_by_role("button", name="Send a test notification").click()
        expect(body).to_contain_text("Delivered Notification (test) to slack")
        assert len(slack.messages) == 2 and slack.url not in page.content()

    page.get_by_role("button", name=re.compile(r"^Mute(?! all)")).click()
    page.get_by_role("menuitem", name="For 1 day").click()
    expect(body).to_contain_text(f"The drop alert for {MARKUP_LABEL}, until")
    page.get_by_role("button", name="Unmute").click()
    expect(body).to_contain_text("Nothing is muted.")
    page.get_by_role("button", name="Accept as baseline").click()
    page.get_by_role("button", name="Accept", exact=True).click()
    wait_until(lambda: server.http.get("/api/alerts").json()["alerts"][0]["status"] == "accepted")

    body = dashboard_tab.open_url(f"{server.url}/releases?old={quote('<i>1')}&new=gone")
    expect(body).to_contain_text("No calls of version “gone” match these filters.")
