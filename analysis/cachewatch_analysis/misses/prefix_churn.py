"""Detection of a static prefix that differs from call to call.

An edited prefix, or one with several stable variants, looks the same at first: the first calls of
ten tenants resemble ten calls with a nonce. Only later calls distinguish these cases, so such
misses stay provisional for up to one hour.
"""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from cachewatch.call import HOUR_US
from cachewatch.fingerprint import ChangeKind
from cachewatch_analysis.misses.tables import MissedCall

_WAIT_US: Final = HOUR_US
_MAX_WAITING: Final = 256
_REARRANGED: Final = ("order", "key_order", "whitespace")
_MECHANICAL: Final = ("timestamp", *_REARRANGED)  # Never one tenant's own.
_MECHANICAL_WINDOW_US: Final = 3 * HOUR_US
_CLOSE_CALLS: Final = 6  # Changes this few calls apart recur, however slow the traffic.
_LASTING_SHARE: Final = 0.12


class ProvisionalMiss(Struct, array_like=True, gc=False):
    miss: MissedCall
    static_key: int


class PrefixChurnTracker(Struct, array_like=True):
    calls: int = 0
    changes: list[tuple[int, int]] = []  # The time and call number of the last two.
    churning_us: int = 0  # When the static part was last seen to keep differing.
    waiting: list[ProvisionalMiss] = []
    returned: dict[int, bool] = {}  # For each waiting static part, whether it came back.
    returned_count: int = 0
    last_return_us: int = 0

    def note_change(self, time_us: int, change: ChangeKind | None) -> None:
        mechanical = change in _MECHANICAL
        needed = 1 if mechanical else 2
        if len(self.changes) >= needed:
            then_us, then_calls = self.changes[-needed]
            window_us = _MECHANICAL_WINDOW_US if mechanical else _WAIT_US
            if (
                time_us - then_us <= window_us
                or self.calls - then_calls <= _CLOSE_CALLS * needed / 2
            ):
                self.churning_us = time_us
        if self.changes and self.calls - self.changes[-1][1] == 1:
            self.churning_us = time_us  # Three forms in three calls.
        self.changes = [*self.changes[-1:], (time_us, self.calls)]

    def note_return(self, time_us: int, static_key: int) -> None:
        """A static part came back after another, to start a new conversation."""
        self.last_return_us = time_us
        if self.returned.get(static_key) is False:
            self.returned[static_key] = True
            self.returned_count += 1

    def hold(self, miss: MissedCall, static_key: int) -> None:
        self.waiting.append(ProvisionalMiss(miss, static_key))
        self.returned.setdefault(static_key, False)

    def release(self, now_us: int) -> Iterator[MissedCall]:
        """The misses that have waited long enough, each with its final cause."""
        waiting = self.waiting
        while waiting and (
            len(waiting) > _MAX_WAITING or now_us - waiting[0].miss.time_us > _WAIT_US
        ):
            yield self._decide(waiting[0])
            self.returned_count -= self.returned.pop(waiting.pop(0).static_key, False)

    def as_things_stand(self) -> list[MissedCall]:
        return [self._decide(entry) for entry in self.waiting]

    def _decide(self, entry: ProvisionalMiss) -> MissedCall:
        miss = entry.miss
        keeps_differing = self.churning_us >= miss.time_us - _WAIT_US
        if miss.change in _REARRANGED:  # Two arrangements side by side are one too many.
            keeps_differing |= self.last_return_us > miss.time_us
        elif miss.change not in _MECHANICAL and miss.detail != "switched":
            is_lasting = self.returned.get(entry.static_key, False)
            if is_lasting or self.returned_count > max(1, _LASTING_SHARE * len(self.returned)):
                keeps_differing = False
        return miss if keeps_differing else replace(miss, cause="first_use")
