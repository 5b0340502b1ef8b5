"""HTML tables with pagination and CSV download."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import streamlit as st
from markupsafe import Markup

from cachewatch_analysis.formatting import UNKNOWN_VALUE_TEXT
from cachewatch_dashboard.markup import build_caption, build_tag, render_html
from cachewatch_dashboard.page_context import PageContext
from cachewatch_ingest.files.call_log_csv import escape_cell

DEFAULT_PAGE_SIZE: Final = 15


@dataclass(frozen=True)
class TableColumn[Row]:
    title: str
    # Returns the raw value, which the CSV file contains. `None` excludes the column from the file.
    value_getter: Callable[[Row], Any] | None
    # Formats the value for the page. A column that has one is right-aligned.
    number_formatter: Callable[[Any], str] | None = None
    # Builds the cell's content for the page, instead of the value.
    cell_builder: Callable[[Row], str] | None = None
    is_on_page: bool = True
    is_on_mobile: bool = True
    # Defaults to `title`. Scripts depend on the header, so set it when `title` changes.
    csv_header: str | None = None

    def build_cell_tag(self, tag_name: str, content: str) -> Markup:
        css_classes = (
            "numeric" if self.number_formatter else "",
            "" if self.is_on_mobile else "desktop-only",
        )
        return build_tag(tag_name, content, css=" ".join(css_classes).strip())

    def build_cell_content(self, row: Row) -> str:
        if self.cell_builder:
            return self.cell_builder(row)
        value = self.value_getter(row) if self.value_getter else None
        if self.number_formatter:
            text = self.number_formatter(value)
        else:
            text = UNKNOWN_VALUE_TEXT if value is None else str(value)
        return build_tag("span", text, css="secondary") if value is None else text


def build_time_column[Row](
    page_context: PageContext,
    title: str,
    get_time_us: Callable[[Row], int | None],
    *,
    is_on_mobile: bool = True,
) -> TableColumn[Row]:
    def format_iso_time(row: Row) -> str:
        time_us = get_time_us(row)
        return page_context.to_local_time(time_us).isoformat() if time_us else ""

    def build_time_cell(row: Row) -> str:
        if not (time_us := get_time_us(row)):
            return ""
        return build_tag("time", page_context.format_time(time_us, has_seconds=True))

    return TableColumn(
        title, format_iso_time, cell_builder=build_time_cell, is_on_mobile=is_on_mobile
    )


def render_table[Row](
    name: str,
    columns: Sequence[TableColumn[Row]],
    rows: Sequence[Row],
    *,
    page_size: int = DEFAULT_PAGE_SIZE,
    prefetch: Callable[[Sequence[Row]], None] | None = None,
) -> None:
    """Render one page of `rows`. `prefetch` receives that page before its cells are built."""
    table_container = st.container()
    page_rows = render_pagination(name, columns, rows, page_size)
    if prefetch:
        prefetch(page_rows)
    page_columns = [column for column in columns if column.is_on_page]
    header_cells = (column.build_cell_tag("th", column.title) for column in page_columns)
    header = build_tag("thead", build_tag("tr", *header_cells))
    body = build_tag("tbody", *(_build_row_tag(page_columns, row) for row in page_rows))
    with table_container:
        table = build_tag("table", header, body, id=name)
        render_html(build_tag("div", table, css="table-container"))


def render_pagination[Row](
    name: str, columns: Sequence[TableColumn[Row]], rows: Sequence[Row], page_size: int
) -> Sequence[Row]:
    """Render the page selector and the CSV button, and return the rows of the selected page."""
    start_index = 0
    with st.container(key=f"pagination-{name}", horizontal=True, vertical_alignment="center"):
        if len(rows) > page_size:
            page_count = math.ceil(len(rows) / page_size)
            page_number = st.pagination(page_count, max_visible_pages=5, key=f"page-of-{name}")
            start_index = (page_number - 1) * page_size
            end_index = min(start_index + page_size, len(rows))
            render_html(build_caption(f"{start_index + 1:,} to {end_index:,} of {len(rows):,}"))
        st.download_button(
            "CSV",
            partial(_encode_csv, columns, rows),
            f"cachewatch-{name}.csv",
            "text/csv",
            key=f"csv-{name}",
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )
    return rows[start_index : start_index + page_size]


def _build_row_tag[Row](columns: Sequence[TableColumn[Row]], row: Row) -> Markup:
    cells = (column.build_cell_tag("td", column.build_cell_content(row)) for column in columns)
    return build_tag("tr", *cells)


def _encode_csv[Row](columns: Sequence[TableColumn[Row]], rows: Sequence[Row]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(column.csv_header or column.title for column in columns if column.value_getter)
    for row in rows:
        values = (column.value_getter(row) for column in columns if column.value_getter)
        writer.writerow(
            escape_cell(value) if value and isinstance(value, str) else value for value in values
        )
    # Without a byte order mark, Excel guesses the encoding.
    return buffer.getvalue().encode("utf-8-sig")
