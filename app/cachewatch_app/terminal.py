"""Tables and JSON on standard output. Labels are user input and are never parsed as markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import Final

import msgspec

from cachewatch.call import SECOND_US
from cachewatch.text import escape_control_characters
from cachewatch_app.serializers import JsonObject, encode_json
from cachewatch_ingest.timestamps import format_time

NO_CALLS_MESSAGE: Final = (
    "No calls found. Check the time range and any filters. "
    "`cachewatch doctor` shows what has been received and how to send calls."
)


def format_time_to_second(time_us: int) -> str:
    return format_time(time_us - time_us % SECOND_US)


def print_json(document: JsonObject) -> None:
    sys.stdout.buffer.write(msgspec.json.format(encode_json(document), indent=2) + b"\n")


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, text_column_count: int = 1
) -> None:
    """Align the first `text_column_count` columns left, and the remaining columns right."""
    table = [[escape_control_characters(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        cells = (
            cell.ljust(width) if index < text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
