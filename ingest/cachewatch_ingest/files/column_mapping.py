"""Mapping of CSV columns or JSON keys to call log fields, and parsing of their text values."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Final

from msgspec import Raw, json

from cachewatch.call import BadRecordError
from cachewatch_ingest.files.call_log_line import CallLogLine
from cachewatch_ingest.files.parsed_batch import MAX_FIELDS
from cachewatch_ingest.files.record_splitting import decode_record
from cachewatch_ingest.files.token_columns import (
    TOKEN_ROLE_BY_COLUMN,
    build_usage,
    check_token_columns,
)

NESTED_FIELDS: Final = ("usage", "request")

_FIELD_BY_NAME: Final = {name.replace("_", ""): name for name in CallLogLine.__struct_fields__}
# An alias applies only if no column has the field's canonical name.
_FIELD_BY_ALIAS: Final = {
    **dict.fromkeys(("timestamp", "starttime", "startedat", "createdat", "datetime"), "time"),
    **dict.fromkeys(("timeutc", "timestamputc"), "time"),
    "date": "date",
    "modelname": "model",
    "servicename": "service",
    "release": "version",
    "env": "environment",
    "conversationid": "conversation",
    "latencyms": "duration_ms",
}
_MAX_NAME_CHARS: Final = 99  # Longer names are ignored, so that `resolve_field_name` caches none.
_USAGE_DECODER: Final = json.Decoder[Any](dict[str, Any] | list[Any] | None)
_GROUPED_DIGITS_PATTERN: Final = re.compile(
    r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*|[1-9]\d?(,\d\d)+,\d{3}"
)
_DECIMAL_PATTERN: Final = re.compile(r"(.+?)[.,](\d+)")


@lru_cache(maxsize=4096)
def resolve_field_name(name: str) -> str | None:
    """Return the `CallLogLine` field or the token role for the column or key `name`."""
    normalized = _normalize_name(name)
    token_role = TOKEN_ROLE_BY_COLUMN.get(normalized.removeprefix("usage").removeprefix("metadata"))
    return _FIELD_BY_NAME.get(normalized) or _FIELD_BY_ALIAS.get(normalized) or token_role


def has_call_log_fields(names: Sequence[str]) -> bool:
    """Return whether `names` covers at least two of time, model and usage."""
    fields = {
        resolve_field_name(name) for name in names[:MAX_FIELDS] if len(name) <= _MAX_NAME_CHARS
    }
    has_usage = "usage" in fields or not fields.isdisjoint(TOKEN_ROLE_BY_COLUMN.values())
    return has_usage + ("model" in fields) + ("time" in fields or "date" in fields) >= 2


class ColumnMapping:
    """The field of each column. Raises `BadRecordError` if `names` cannot describe a call."""

    def __init__(self, names: Sequence[str], decimal_mark: str = ".") -> None:
        if len(names) > MAX_FIELDS:
            raise BadRecordError(f"there are more than {MAX_FIELDS:,} fields")
        self.index_by_field = _build_index_by_field(names)
        self._date_index = self.index_by_field.get("date")
        if "time" not in self.index_by_field and self._date_index is not None:
            self.index_by_field["time"], self._date_index = self.index_by_field.pop("date"), None
        for required_field in ("time", "model"):
            if required_field not in self.index_by_field:
                raise BadRecordError(f"{required_field} is missing")
        roles = [role for role in self.index_by_field if role in TOKEN_ROLE_BY_COLUMN.values()]
        if "usage" not in self.index_by_field:
            check_token_columns(roles)
        self._token_columns = [
            (role, self.index_by_field[role], names[self.index_by_field[role]]) for role in roles
        ]
        self._decimal_mark = decimal_mark
        parser_by_field: dict[str, Callable[[str], object]] = {
            "usage": _parse_usage,
            "request": lambda cell: Raw(cell.encode()),
            **{
                name: partial(self._parse_float, name)
                for name in ("duration_ms", "ttft_ms", "reported_cost_usd")
            },
            **{
                name: partial(self._parse_integer, name)
                for name in ("cachewatch_distance", "cachewatch_flags")
            },
        }
        self._field_columns = [
            (name, index, parser_by_field.get(name))
            for name, index in self.index_by_field.items()
            if name in CallLogLine.__struct_fields__
        ]

    def parse_cells(self, cells: Sequence[str]) -> CallLogLine:
        fields: dict[str, Any] = {
            name: parse(cell) if parse else cell
            for name, index, parse in self._field_columns
            if (cell := cells[index])
        }
        if self._date_index is not None and re.match(r"\d\d?:\d\d", fields.get("time", "")):
            fields["time"] = f"{cells[self._date_index]} {fields['time']}"
        if "time" not in fields or "model" not in fields:
            raise BadRecordError(f"{'model' if 'time' in fields else 'time'} is empty")
        if fields.get("usage") is None:
            fields["usage"] = build_usage(
                {
                    role: self._parse_integer(name, cell)
                    for role, index, name in self._token_columns
                    if (cell := cells[index])
                }
            )
        return CallLogLine(**fields)

    def _parse_integer(self, name: str, cell: str) -> int:
        if cell.isdecimal() and len(cell) < 19:
            return int(cell)
        # For an integer, 1.234 can only be grouped digits, but 20.000 can also mean 20.
        if _GROUPED_DIGITS_PATTERN.fullmatch(cell) and len(cell) < 25:
            if re.fullmatch(rf"\d+\{self._decimal_mark}000", cell):
                raise _build_ambiguous_number_error(name, cell)
            return int(re.sub(r"\D", "", cell))
        number = self._parse_float(name, cell)
        if not number.is_integer() or re.search("[eE]", cell):
            raise BadRecordError(f"{name} must be an integer with no exponent")
        return int(number)

    def _parse_float(self, name: str, cell: str) -> float:
        if self._decimal_mark == "," or not cell.replace(".", "", 1).isdecimal():
            cell = self._normalize_number(name, cell)
        try:
            number = float(cell)
        except ValueError:
            raise BadRecordError(f"{name} is not a number") from None
        if not 0 <= number < 1e18:
            raise BadRecordError(f"{name} is {'negative' if number < 0 else 'too large'}")
        return number

    def _normalize_number(self, name: str, cell: str) -> str:
        if len(cell) > 40:
            return ""
        cell = unicodedata.normalize("NFKC", cell).strip()
        if name.endswith("_ms"):
            cell = cell.removesuffix("ms").rstrip()
        if grouped_match := _GROUPED_DIGITS_PATTERN.fullmatch(cell):
            if grouped_match[2] or grouped_match[1] not in (".", ","):
                return re.sub(r"\D", "", cell)
            if grouped_match[1] == "." and self._decimal_mark == ",":
                raise _build_ambiguous_number_error(name, cell)
            return cell.replace(",", "." if self._decimal_mark == "," else "")
        if decimal_match := _DECIMAL_PATTERN.fullmatch(cell):
            integer_part = (
                re.sub(r"\D", "", decimal_match[1])
                if _GROUPED_DIGITS_PATTERN.fullmatch(decimal_match[1])
                else decimal_match[1]
            )
            return f"{integer_part}.{decimal_match[2]}"
        return cell.replace(",", ".")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _build_index_by_field(names: Sequence[str]) -> dict[str, int]:
    index_by_field: dict[str, int] = {}
    for index, name in sorted(
        enumerate(names), key=lambda item: _normalize_name(item[1]) in _FIELD_BY_ALIAS
    ):
        field = resolve_field_name(name) if len(name) <= _MAX_NAME_CHARS else None
        if field is None:
            continue
        first_index = index_by_field.setdefault(field, index)
        if first_index != index and _normalize_name(names[first_index]) == _normalize_name(name):
            raise BadRecordError(f"{name.strip()} appears twice")
    return index_by_field


def _parse_usage(cell: str) -> object:
    try:
        return decode_record(_USAGE_DECODER, cell.encode())
    except BadRecordError as error:
        raise BadRecordError(f"usage must be a JSON object or array ({error})") from None


def _build_ambiguous_number_error(name: str, cell: str) -> BadRecordError:
    return BadRecordError(
        f"{name} {cell} could have a decimal mark or a thousands separator: "
        "save numbers without thousands separators"
    )
