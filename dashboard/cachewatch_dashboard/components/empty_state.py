"""The banner that replaces a page when no call matches its filters."""

from msgspec.structs import replace

from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis.page_queries import time_ranges
from cachewatch_dashboard import query_params
from cachewatch_dashboard.markup import build_banner, build_tag, render_html
from cachewatch_dashboard.page_context import PageContext


def render_empty_state(page_context: PageContext, path: str) -> None:
    """Render the banner, with a link to the page at `path` without the filter at fault."""
    all_time_filter = replace(page_context.call_filter, since_us=None, until_us=None)
    if all_time_range := page_context.run_query(time_ranges.query_call_time_range, all_time_filter):
        last_call_time = page_context.format_time(all_time_range.last_us)
        message = f"No calls in this time range. The latest call was on {last_call_time}."
        url = query_params.build_page_url(path, since=(), until=())
        link = build_tag("a", "Show the latest calls", href=url)
    else:
        message = "No calls match these filters."
        url = query_params.build_page_url(path, **dict.fromkeys(FILTER_LABELS, ()))
        link = build_tag("a", "Clear the filters", href=url)
    render_html(build_banner(message, link))
