"""An SVG sparkline of the hit ratio, for table cells."""

from itertools import groupby
from typing import Final
from urllib.parse import quote

from markupsafe import Markup

from cachewatch_analysis.page_queries.time_series import UsageSeries
from cachewatch_dashboard.charts.base import SERIES_COLORS
from cachewatch_dashboard.markup import build_tag

_WIDTH_PX: Final = 130
_HEIGHT_PX: Final = 24
_CIRCLE_PATH: Final = "m-1 0a1 1 0 1 0 2 0a1 1 0 1 0-2 0"  # A line cannot show an isolated point.


def build_sparkline(series: UsageSeries) -> Markup:
    """Build an image of `series`. The y axis is always 0 to 100%, so that rows are comparable."""
    indexed_ratios = enumerate(point.hit_ratio if point else None for point in series)
    path = ""
    for is_gap, segment in groupby(indexed_ratios, lambda item: item[1] is None):
        if not is_gap:
            points = [
                f"{(index + 0.5) * _WIDTH_PX / len(series):.1f} "
                f"{(1 - (ratio or 0)) * _HEIGHT_PX:.1f}"
                for index, ratio in segment
            ]
            path += f"M{'L'.join(points)}{'' if len(points) > 1 else _CIRCLE_PATH}"
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" '
        f'viewBox="-2 -2 {_WIDTH_PX + 4} {_HEIGHT_PX + 4}">'
        f'<rect width="{_WIDTH_PX}" height="{_HEIGHT_PX}" fill="#808a9d" opacity=".09"/>'
        f'<path d="{path}" fill="none" stroke="{SERIES_COLORS[0]}" stroke-width="1.6" '
        'stroke-linecap="round" stroke-linejoin="round"/></svg>'
    )
    data_url = f"data:image/svg+xml,{quote(svg)}"
    return build_tag("img", css="sparkline", src=data_url, alt="Hit ratio over the time range")
