"""Exports calls as a JSON call log, CSV or Parquet. JSON and CSV can be imported again."""

import csv
import gzip
import io
import os
import tempfile
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import IO, Final, Literal, cast

import msgspec
lazy import pyarrow as pa
lazy from pyarrow import parquet
lazy from sqlalchemy import Column, MetaData, Table

from cachewatch.call import Call
from cachewatch.dimensions import ALL_LABELS
from cachewatch_ingest.files.call_log_csv import escape_cell
from cachewatch_ingest.files.call_log_line import CallLogLine, CallLogUsage
from cachewatch_ingest.timestamps import format_time
lazy from cachewatch_ingest.store.database import to_arrow
lazy from cachewatch_ingest.store.schema import calls

ExportFormat = Literal["jsonl", "json", "csv", "parquet"]
type CallPages = Iterable[list[Call]]

FORMAT_BY_SUFFIX: Final[dict[str, ExportFormat]] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".log": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".parquet": "parquet",
}
_USAGE_FIELDS: Final = CallLogUsage.__struct_fields__
_EMPTY_USAGE: Final = CallLogUsage(None)
# The documented column order. The column of any other label follows these.
_DOCUMENTED_COLUMNS: Final = (
    *("time", "id", "service", "feature", "version", "environment", "conversation", "provider"),
    *(
        "model",
        "status",
        "duration_ms",
        "ttft_ms",
        *_USAGE_FIELDS,
        "reported_cost_usd",
        "price_variant",
    ),
    *("provider_miss_reason", "prompt_hash", "fingerprint", "cachewatch_source"),
    *("cachewatch_distance", "cachewatch_flags", "cachewatch_trace"),
)
_COLUMNS: Final = tuple(dict.fromkeys((*_DOCUMENTED_COLUMNS, *ALL_LABELS)))
_FIELD_BY_COLUMN: Final = {
    "time": "start_us",
    "cachewatch_source": "source",
    "cachewatch_distance": "distance",
    "cachewatch_flags": "flags",
    "cachewatch_trace": "trace_key",
}
_FIELDS: Final = tuple(_FIELD_BY_COLUMN.get(column, column) for column in _COLUMNS)
_get_field_values: Final = attrgetter(*_FIELDS)
_get_usage_values: Final = attrgetter(*_USAGE_FIELDS)
_TIME_INDEX, _FINGERPRINT_INDEX, _TRACE_INDEX = map(
    _FIELDS.index, ("start_us", "fingerprint", "trace_key")
)


def write_calls(pages: CallPages, file: IO[bytes], export_format: ExportFormat) -> None:
    writers: dict[ExportFormat, Callable[[CallPages, IO[bytes]], None]] = {
        "jsonl": _write_jsonl,
        "json": _write_json_array,
        "csv": _write_csv,
        "parquet": _write_parquet,
    }
    writers[export_format](pages, file)


@contextmanager
def open_atomic_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete. A `.gz` suffix enables gzip."""
    with _open_replacement_file(path) as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        with gzip.GzipFile(path.name, "wb", compresslevel=4, fileobj=file) as gzip_file:
            yield cast(IO[bytes], gzip_file)


@contextmanager
def _open_replacement_file(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as device:
            yield device
        return
    target_path = path.resolve()
    descriptor, temporary_path = tempfile.mkstemp(".part", ".cachewatch-", target_path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(temporary_path).replace(target_path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _to_log_line(call: Call) -> CallLogLine:
    usage = CallLogUsage(*_get_usage_values(call))
    return CallLogLine(
        time=format_time(call.start_us),
        usage=None if usage == _EMPTY_USAGE else msgspec.to_builtins(usage),
        id=call.id,
        status=call.status,
        duration_ms=call.duration_ms,
        ttft_ms=call.ttft_ms,
        fingerprint=_encode_fingerprint(call.fingerprint),
        reported_cost_usd=call.reported_cost_usd,
        price_variant=call.price_variant,
        provider_miss_reason=call.provider_miss_reason,
        cachewatch_source=call.source,
        cachewatch_distance=call.distance,
        cachewatch_flags=call.flags or None,
        cachewatch_trace=_format_trace_key(call.trace_key),
        **{name: getattr(call, name) for name in ALL_LABELS},
    )


def _write_jsonl(pages: CallPages, file: IO[bytes]) -> None:
    encoder = msgspec.json.Encoder()
    for page in pages:
        file.write(encoder.encode_lines(map(_to_log_line, page)))


def _write_json_array(pages: CallPages, file: IO[bytes]) -> None:
    file.write(b"[")
    separator = b"\n"
    for page in pages:
        for call in page:
            file.write(separator + msgspec.json.encode(_to_log_line(call)))
            separator = b",\n"
    file.write(b"\n]\n")


def _write_csv(pages: CallPages, file: IO[bytes]) -> None:
    file.write(",".join(_COLUMNS).encode() + b"\r\n")
    for page in pages:
        buffer = io.StringIO()
        csv.writer(buffer).writerows(map(_to_csv_row, page))
        file.write(buffer.getvalue().encode())


def _to_csv_row(call: Call) -> list[object]:
    values = list(_get_field_values(call))
    values[_TIME_INDEX] = format_time(call.start_us)
    values[_FINGERPRINT_INDEX] = _encode_fingerprint(call.fingerprint)
    values[_TRACE_INDEX] = _format_trace_key(call.trace_key)
    return [escape_cell(value) if type(value) is str else value for value in values]


def _write_parquet(pages: CallPages, file: IO[bytes]) -> None:
    columns = [
        Column(name, calls.c[field].type) for name, field in zip(_COLUMNS, _FIELDS, strict=True)
    ]
    export_table = Table("export", MetaData(), *columns)

    def build_arrow_table(page: list[Call]) -> pa.Table:
        table = to_arrow(export_table, list(map(_get_field_values, page)))
        return table.set_column(_TIME_INDEX, "time", table["time"].cast(pa.timestamp("us", "UTC")))

    with parquet.ParquetWriter(file, build_arrow_table([]).schema, compression="zstd") as writer:
        for page in pages:
            writer.write_table(build_arrow_table(page))


def _encode_fingerprint(fingerprint: bytes | None) -> str | None:
    return None if fingerprint is None else b64encode(fingerprint).decode()


def _format_trace_key(trace_key: int | None) -> str | None:
    """Format `trace_key` as hexadecimal, because a spreadsheet would round a 63-bit integer."""
    return None if trace_key is None else hex(trace_key)
