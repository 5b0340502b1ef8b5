"""Assertions that fail a test when a change to an app would break its prompt cache."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from inspect import iscoroutine
from time import time
from typing import Any, Final

from cachewatch.call import BadRecordError
from cachewatch.fingerprint import Fingerprint
from cachewatch.fingerprint.layout import STARTS_MESSAGE
from cachewatch.fingerprint.request import RequestBody
from cachewatch.prompt_diff import RequestSnapshot, compute_prompt_diff, format_prompt_diff

__all__ = ["assert_same_prefix", "assert_stable_prefix"]
__tracebackhide__ = True  # Makes pytest report the caller's line.

# Changes the year, quarter, month, day, weekday, AM/PM and every smaller unit.
_CLOCK_OFFSET_S: Final = timedelta(
    days=460, hours=12, minutes=17, seconds=23.456789
).total_seconds()
# A single-message prompt has no static blocks, so this fraction of it must be identical.
_MIN_SHARED_FRACTION: Final = 0.5


def assert_stable_prefix(
    build: Callable[..., Any], *inputs: object, static_blocks: int | None = None
) -> None:
    """Assert that `build` returns the same static prefix for all `inputs` and at two times.

    `build` takes one input, or no argument if `inputs` is empty, and returns a request body: the
    keyword arguments of the SDK call, their JSON, or only the messages. It may be async. It runs
    with the clock frozen at the current time, and again at more than a year later.

    `static_blocks` is the number of leading blocks (tools, then system blocks, then message parts)
    that must be identical. By default it is derived from the cache breakpoints.

    Raises ModuleNotFoundError if time-machine, from the `testing` extra, is not installed.
    """
    now_s = time()
    first_snapshot = None
    for input_number, arguments in enumerate([(value,) for value in inputs] or [()], 1):
        snapshot, later_snapshot = (
            _build_snapshot(build, arguments, timestamp_s)
            for timestamp_s in (now_s, now_s + _CLOCK_OFFSET_S)
        )
        block_count = static_blocks
        if block_count is None:
            block_count = max(
                _count_time_invariant_blocks(snapshot.fingerprint),
                _count_time_invariant_blocks(later_snapshot.fingerprint),
            )
        _assert_prefix_intact(
            snapshot, later_snapshot, block_count, "when the prompt is built again at a later time"
        )
        first_snapshot = first_snapshot or snapshot
        _assert_prefix_intact(
            first_snapshot, snapshot, static_blocks, f"between input 1 and input {input_number}"
        )


def assert_same_prefix(a: RequestBody, b: RequestBody, *, static_blocks: int | None = None) -> None:
    """Assert that the request bodies `a` and `b` have the same static prefix."""
    _assert_prefix_intact(
        RequestSnapshot(a), RequestSnapshot(b), static_blocks, "between the two requests"
    )


def _build_snapshot(
    build: Callable[..., Any], arguments: tuple[object, ...], timestamp_s: float
) -> RequestSnapshot:
    try:
        import time_machine  # Optional: the rest of this module works without it.
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "assert_stable_prefix requires time-machine to set the clock. Install it with "
            '`pip install "/path/to/clone[testing]"`, where /path/to/clone is your clone of '
            "cachewatch, or with `pip install time-machine`.",
            name="time_machine",
        ) from None
    with time_machine.travel(timestamp_s, tick=False):
        request = build(*arguments)
        request = asyncio.run(request) if iscoroutine(request) else request
    try:
        return RequestSnapshot({"messages": request} if isinstance(request, list) else request)
    except BadRecordError as error:
        raise TypeError(
            f"build must return the SDK call's keyword arguments, or a list of messages ({error})"
        ) from None


def _assert_prefix_intact(
    a: RequestSnapshot, b: RequestSnapshot, block_count: int | None, condition: str
) -> None:
    if block_count is None:
        block_count = max(_count_static_blocks(snapshot.fingerprint) for snapshot in (a, b))
    diff = compute_prompt_diff(a, b)
    block_count = min(block_count, max(a.fingerprint.block_count, b.fingerprint.block_count))
    is_intact = (
        diff.intact_block_count >= block_count
        if block_count
        else diff.shared_fraction >= _MIN_SHARED_FRACTION
    )
    if not is_intact:
        raise AssertionError(
            "\n".join([f"The static prefix changes {condition}.", *format_prompt_diff(diff)])
        )


def _count_static_blocks(fingerprint: Fingerprint) -> int:
    """Count the blocks up to the last cache breakpoint, or else the tools and system blocks.

    If the last block has a breakpoint, breakpoints in messages are ignored, because they move as
    the conversation grows.
    """
    breakpoint_indexes = list(fingerprint.breakpoint_ttls_s)
    if fingerprint.block_count - 1 in breakpoint_indexes:
        breakpoint_indexes = [
            index for index in breakpoint_indexes if index < fingerprint.static_block_count
        ]
    return max(breakpoint_indexes) + 1 if breakpoint_indexes else fingerprint.static_block_count


def _count_time_invariant_blocks(fingerprint: Fingerprint) -> int:
    """Count the blocks that must not depend on the clock.

    These are the static blocks and, if the history is cached, all messages but the last.
    """
    if (
        fingerprint.breakpoint_ttls_s
        and max(fingerprint.breakpoint_ttls_s) < fingerprint.block_count - 1
    ):
        return _count_static_blocks(fingerprint)
    message_start_indexes = [
        index for index, flags in enumerate(fingerprint.block_flags) if flags & STARTS_MESSAGE
    ]
    return max([_count_static_blocks(fingerprint), *message_start_indexes[-1:]])
