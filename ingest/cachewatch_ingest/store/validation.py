"""Validation of calls, and conversion of the valid ones to Arrow rows. It uses no database.

Rejection reasons are stored in dropped-call records and matched by `doctor`: do not reword them.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Final

import msgspec
import pyarrow as pa
import xxhash

from cachewatch import limits
from cachewatch.call import DAY_US, BadRecordError, Call, DroppedCalls, get_now_us
from cachewatch.dimensions import BOUNDED_LABELS
from cachewatch.fingerprint import KeyedHasher
from cachewatch_ingest.store.arrow_rows import to_record_batch

type LabelValues = tuple[str, ...]  # In the order of `BOUNDED_LABELS`.
get_label_values: Final = attrgetter(*BOUNDED_LABELS)

_SLICE_CALL_COUNT: Final = 1000  # The copies of one slice fit in the CPU cache.
_encode_calls: Final = msgspec.msgpack.Encoder().encode
_decode_calls: Final = msgspec.msgpack.Decoder(list[Call]).decode


class CallRejection(msgspec.Struct):
    index: int  # The call's index in the validator's input.
    reason: str


@dataclass
class ValidatedBatch:
    """The result of validating a batch, ready for `CallStore.add_validated_batches`."""

    rows: pa.RecordBatch  # See `to_record_batch`.
    label_combinations: list[LabelValues]  # Distinct, in order of first occurrence in `rows`.
    rejections: list[CallRejection]
    dropped_calls: list[DroppedCalls]  # Covers `rejections` and the calls dropped before ingest.


class CallValidator:
    """Thread-safe. Pickling keeps only the hash key, not the hasher's cache."""

    def __init__(self, hash_key: bytes) -> None:
        self._hash_key = hash_key
        self._hasher = KeyedHasher(hash_key)

    def __reduce__(self) -> tuple[type[CallValidator], tuple[bytes]]:
        return CallValidator, (self._hash_key,)

    def __call__(self, calls: Sequence[Call], *, is_backfill: bool = False) -> ValidatedBatch:
        """Validate each of `calls`, and apply the hash key to the valid calls' fingerprints."""
        max_start_us = (
            limits.MAX_TIMESTAMP_US
            if is_backfill
            else get_now_us() + limits.MAX_DAYS_AHEAD * DAY_US
        )
        rejections: list[CallRejection] = []
        label_combinations: dict[LabelValues, None] = {}
        row_batches = []
        for offset in range(0, len(calls) or 1, _SLICE_CALL_COUNT):
            call_slice = calls[offset : offset + _SLICE_CALL_COUNT]
            valid_calls, slice_rejections = self._validate_slice(call_slice, max_start_us)
            rejections += (
                CallRejection(offset + rejection.index, rejection.reason)
                for rejection in slice_rejections
            )
            label_combinations |= dict.fromkeys(map(get_label_values, valid_calls))
            row_batches.append(to_record_batch(valid_calls))
        dropped_calls = [] if is_backfill else to_dropped_calls(calls, rejections)
        return ValidatedBatch(
            pa.concat_batches(row_batches), list(label_combinations), rejections, dropped_calls
        )

    def _validate_slice(
        self, calls: Sequence[Call], max_start_us: int
    ) -> tuple[list[Call], list[CallRejection]]:
        valid_calls: list[Call] = []
        rejections: list[CallRejection] = []
        decoded_calls = None
        with suppress(msgspec.ValidationError, OverflowError, UnicodeEncodeError):
            # Nearly every slice is valid, and one round trip is faster than one per call.
            decoded_calls = _copy_with_field_validation(calls)
        for index, original_call in enumerate(calls):
            try:
                if decoded_calls:
                    call = decoded_calls[index]
                else:
                    (call,) = _copy_with_field_validation([original_call])
                _check_plausibility(call, max_start_us)
                if call.fingerprint is not None:
                    self._hasher.apply_key(call)
            except (msgspec.ValidationError, BadRecordError) as error:
                rejections.append(CallRejection(index, str(error).replace("`$[0].", "`")))
            except OverflowError:
                rejections.append(
                    CallRejection(index, "a number is too large to be a count or a time")
                )
            except UnicodeEncodeError:
                rejections.append(CallRejection(index, "a label is not valid Unicode"))
            else:
                valid_calls.append(call)
        return valid_calls, rejections


def to_dropped_calls(batch: Sequence[Call], rejections: list[CallRejection]) -> list[DroppedCalls]:
    """Group `rejections` by service and reason. A resent `batch` produces the same ids."""
    rejected_calls = [(batch[rejection.index], rejection.reason) for rejection in rejections]
    batch_id = xxhash.xxh3_64_hexdigest(ascii([call.id for call, _ in rejected_calls]).encode())
    count_by_service_and_reason = Counter(
        (call.service[: limits.MAX_LABEL_CHARS].encode(errors="replace").decode(), reason)
        for call, reason in rejected_calls
    )
    return [
        DroppedCalls(f"{batch_id}-{index}", get_now_us(), service, f"refused: {reason}", call_count)
        for index, ((service, reason), call_count) in enumerate(count_by_service_and_reason.items())
    ]


def _copy_with_field_validation(calls: Sequence[Call]) -> list[Call]:
    """Copy `calls` through msgpack, because decoding enforces the constraints on their fields."""
    return _decode_calls(_encode_calls(calls))


def _check_plausibility(call: Call, max_start_us: int) -> None:
    if call.start_us < limits.MIN_TIMESTAMP_US:
        raise BadRecordError("the time is before the year 2000")
    if call.start_us > max_start_us:
        raise BadRecordError("the time is too far in the future")
    long_ttl_tokens = (call.cache_write_1h_tokens or 0) + (call.cache_write_12h_tokens or 0)
    if long_ttl_tokens > (call.cache_write_tokens or 0):
        raise BadRecordError("the 1-hour and 12-hour writes exceed all written tokens")
