"""The record format of the spool files and of the `/v1/spool` request body.

A record is `RS "cw1 " CRC " " KIND " " JSON LF`. JSON cannot contain either delimiter, and a record
has one at each end, so corruption never affects adjacent records.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

import msgspec
from xxhash import xxh3_128_hexdigest

from cachewatch.call import UNKNOWN, Call, DroppedCalls, get_now_us

_RECORD_SEPARATOR: Final = b"\x1e"
_VERSION_PREFIX: Final = b"cw1 "
_HEADER_BYTES: Final = len(b"cw1 00000000 ")
_LINE_PATTERN: Final = re.compile(rb"[^\n]+")
_KIND_BYTES: Final = len(b"call ")

_encoder: Final = msgspec.json.Encoder()
_call_decoder: Final = msgspec.json.Decoder(Call)
_dropped_calls_decoder: Final = msgspec.json.Decoder(DroppedCalls)


@dataclass
class SpoolRecords:
    calls: list[Call] = field(default_factory=list)
    dropped_calls: list[DroppedCalls] = field(default_factory=list)


def encode_record(record: Call | DroppedCalls) -> bytes:
    body = (b"call " if isinstance(record, Call) else b"loss ") + _encoder.encode(record)
    return b"%b%b%b\n" % (_RECORD_SEPARATOR, _encode_header(body), body)


def decode_records(data: bytes) -> SpoolRecords:
    """Decode the valid records, and count the corrupt ones in one `DroppedCalls`.

    Its id is a hash of `data`, so decoding the same data again does not count them twice.
    """
    records = SpoolRecords()
    corrupt_record_count = stray_line_count = 0
    for match in _LINE_PATTERN.finditer(data.replace(_RECORD_SEPARATOR, b"\n")):
        line = match.group()
        record = _decode_record(line)
        if isinstance(record, Call):
            records.calls.append(record)
        elif record is not None:
            records.dropped_calls.append(record)
        elif line.startswith(_VERSION_PREFIX):
            corrupt_record_count += 1
        else:
            stray_line_count += 1
    if corrupt_record_count or stray_line_count:
        record_id = xxh3_128_hexdigest(data)
        dropped_call_count = max(corrupt_record_count, 1)
        records.dropped_calls.append(
            DroppedCalls(
                record_id, get_now_us(), UNKNOWN, "damaged spool record", dropped_call_count
            )
        )
    return records


def encode_as_dropped_calls(data: bytes, reason: str) -> bytes:
    """Return encoded `DroppedCalls` records that count the calls in `data`, which is discarded."""
    records = decode_records(data)
    call_counts = Counter((call.service, reason) for call in records.calls)
    for dropped in records.dropped_calls:
        call_counts[dropped.service, dropped.reason] += dropped.call_count
    digest = xxh3_128_hexdigest(data)
    return b"".join(
        encode_record(
            DroppedCalls(f"{digest}-{index}", get_now_us(), service, drop_reason, call_count)
        )
        for index, ((service, drop_reason), call_count) in enumerate(call_counts.items())
    )


def split_records(data: bytes, max_bytes: int) -> Iterator[bytes]:
    """Split `data` between records into chunks that exceed `max_bytes` by at most one record."""
    start = 0
    while start < len(data):
        end = data.find(_RECORD_SEPARATOR, start + max_bytes)
        end = len(data) if end < 0 else end
        yield data[start:end]
        start = end


def _encode_header(body: bytes) -> bytes:
    return b"%b%08x " % (_VERSION_PREFIX, zlib.crc32(body))


def _decode_record(line: bytes) -> Call | DroppedCalls | None:
    body = line[_HEADER_BYTES:]
    if not line.startswith(_VERSION_PREFIX) or not line.startswith(_encode_header(body)):
        return None
    decoder = _call_decoder if body.startswith(b"call ") else _dropped_calls_decoder
    try:
        return decoder.decode(body[_KIND_BYTES:])
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None
