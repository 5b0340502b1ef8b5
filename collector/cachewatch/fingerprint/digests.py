"""Computes the normalised digests and the segment digests of one block."""

import re
import struct
from heapq import nsmallest
from itertools import islice, pairwise
from typing import Final

from msgspec import MsgspecError, json
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from cachewatch.fingerprint.layout import (
    DIGEST_MASK,
    PLAIN_DIGEST_FORMAT,
    SEGMENT_BOUNDARIES,
    SKETCH_DIGEST_COUNT,
    count_segments,
)

_WHITESPACE: Final = b" \t\r\n"
_DIGITS_TO_ZERO: Final = bytes.maketrans(b"123456789", b"0" * 9)
_SEPARATORS_TO_NEWLINE: Final = bytes.maketrans(b",;.[]{}", b"\n" * 7)
_MONTH_REGEX: Final = rb"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"

# `_TIMESTAMP_PATTERN` and `_ID_PATTERN` are too slow for whole prompts, so they run only near the
# matches of this prefilter. It runs on text whose digits are all replaced by zeros, and is fast
# because it starts with a literal.
_CANDIDATE_PATTERN: Final = re.compile(
    rb"0(?:[:/]0|[\w-]{3,64}|(?<=\w{6})|[ a-z]{1,9} ago|(?:st|nd|rd|th)? " + _MONTH_REGEX + rb")"
)
_CONTEXT_BYTES: Final = 40
_TIMESTAMP_PATTERN: Final = re.compile(
    rb"(?=[\dA-Z])"  # Skips the alternatives at most offsets.
    rb"\b(?:\d{4}-\d\d-\d\d(?:T[\d:.-]{2,20}(?:Z|\+[\d:]{4,5})?)?"
    rb"|\d\d?:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?: ?[AaPp][Mm])?"
    rb"|\d{1,4}[/.]\d\d?[/.]\d{2,4}"
    rb"|20\d{6}[T_-]?\d{6}Z?"
    rb"|1[5-9]\d{8}(?:\d{3}){0,3}(?:\.\d{1,9})?\b"
    rb"|\d{1,6} ?[a-z]{1,7} ago"
    rb"|(?:\d\d?(?:st|nd|rd|th)? )?"
    + _MONTH_REGEX
    + rb"(?: {1,2}\d\d?(?:st|nd|rd|th)?\b)?(?:,? \d{4})?"
    rb"|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6})"
)
_ID_PATTERN: Final = re.compile(rb"(?<![\w-])(?=[A-Za-z_-]{0,64}\d)(?:[\w-]{8,}|\d{5,})")

# Content-defined chunking: map each byte to one of four symbols, then split at a fixed sequence of
# three.
_BYTES_TO_SYMBOLS: Final = bytes(xxh32_intdigest(bytes([byte])) % 4 for byte in range(256))
_CHUNK_DELIMITER: Final = bytes([0, 1, 2])


def compute_normalized_digests(text: bytes, max_candidates: int) -> tuple[int, int, int, int, int]:
    """Return five digests of `text`, each of which ignores some kinds of change.

    The first four are cumulative: they ignore whitespace, then JSON key order, then timestamps,
    then ids. The fifth ignores the order of items. At most `max_candidates` possible timestamps and
    ids are examined.
    """
    if b"\\" in text:
        text = text.replace(b"\\n", b"\n").replace(b"\\t", b"\t")
    whitespace_digest = _hash_without_whitespace(text)
    sorted_text = _sort_json_keys(text)
    key_order_digest = (
        whitespace_digest if sorted_text is text else _hash_without_whitespace(sorted_text)
    )
    timestamp_digest = id_digest = key_order_digest
    if pieces := _split_at_candidates(sorted_text, max_candidates):
        timestamp_digest = _hash_without_matches(_TIMESTAMP_PATTERN, pieces, key_order_digest)
        id_digest = _hash_without_matches(_ID_PATTERN, pieces, timestamp_digest)
    items = text.replace(b": ", b"\n").translate(_SEPARATORS_TO_NEWLINE, b" ").split()
    order_digest = sum(map(xxh3_64_intdigest, items)) & DIGEST_MASK
    return whitespace_digest, key_order_digest, timestamp_digest, id_digest, order_digest


def compute_segment_digests(text: str) -> bytes:
    """Pack the digests of the segments from the front, those from the back, and a sketch.

    The sketch is a bottom-k MinHash of the content-defined chunks of `text`.
    """
    length = len(text)
    ranges = list(pairwise(SEGMENT_BOUNDARIES[: count_segments(length) + 1]))
    digests = [xxh32_intdigest(text[start:end].encode()) for start, end in ranges]
    digests += [
        xxh32_intdigest(text[max(length - end, 0) : length - start].encode())
        for start, end in ranges
    ]
    chunks = text.encode().translate(_BYTES_TO_SYMBOLS).split(_CHUNK_DELIMITER)
    sketch = nsmallest(
        SKETCH_DIGEST_COUNT, {xxh32_intdigest(chunk) for chunk in chunks if len(chunk) > 16}
    )
    digests += (
        sketch
        if len(sketch) == SKETCH_DIGEST_COUNT
        else [xxh32_intdigest(text.encode())] * SKETCH_DIGEST_COUNT
    )
    return struct.pack(f"<{len(digests)}{PLAIN_DIGEST_FORMAT}", *digests)


def _hash_without_whitespace(text: bytes) -> int:
    return xxh3_64_intdigest(text.translate(None, _WHITESPACE)) & DIGEST_MASK


def _hash_without_matches(
    pattern: re.Pattern[bytes], pieces: list[bytes], previous_digest: int
) -> int:
    """Remove matches of `pattern` from the odd-indexed `pieces` in place, and hash the result.

    Returns `previous_digest` if nothing matches.
    """
    candidates = pieces[1::2]
    pieces[1::2] = stripped_pieces = [pattern.sub(b"", piece) for piece in candidates]
    return (
        previous_digest
        if stripped_pieces == candidates
        else _hash_without_whitespace(b"".join(pieces))
    )


def _sort_json_keys(text: bytes) -> bytes:
    """Sort the keys of the JSON objects embedded in `text`. Return `text` itself if it has none."""
    start = text.find(b"{")
    if start < 0:
        return text
    end = text.rfind(b"}") + 1
    try:
        objects = json.decode(b"[%b]" % text[start:end].replace(b"\n", b" "))
    except MsgspecError, RecursionError:
        return text
    return text[:start] + json.encode(objects, order="sorted")[1:-1] + text[max(start, end) :]


def _split_at_candidates(text: bytes, max_candidates: int) -> list[bytes]:
    """Split `text` so that the odd-indexed pieces contain the timestamp and id candidates.

    Returns an empty list if there are no candidates.
    """
    matches = islice(_CANDIDATE_PATTERN.finditer(text.translate(_DIGITS_TO_ZERO)), max_candidates)
    boundaries: list[int] = []
    for start, end in map(re.Match.span, matches):
        if boundaries and start - _CONTEXT_BYTES <= boundaries[-1]:
            boundaries[-1] = end + _CONTEXT_BYTES
        else:
            boundaries += max(start - _CONTEXT_BYTES, 0), end + _CONTEXT_BYTES
    return (
        [text[start:end] for start, end in pairwise((0, *boundaries, None))] if boundaries else []
    )
