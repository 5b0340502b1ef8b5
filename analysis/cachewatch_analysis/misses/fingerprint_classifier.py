"""The choice of a miss cause for a call that has a fingerprint."""

from itertools import groupby
from typing import Final

from cachewatch.call import SECOND_US
from cachewatch.fingerprint import BlockKind, UnobservedParts, layout
from cachewatch_analysis.misses.call_classification import (
    MissClassification,
    is_read_below_expected,
)
from cachewatch_analysis.misses.missed_token_estimator import MissedTokenEstimator
from cachewatch_analysis.misses.prefix_matching import PrefixMatch, is_first_media_added
from cachewatch_analysis.misses.results import MissCause

_LEAST_UNMARKED_TOKENS: Final = 512
_ESTIMATE_MARGIN: Final = 1.25
_TOOL_RUNS: Final = (BlockKind.TOOL_CALL, BlockKind.TOOL_RESULT)


class FingerprintClassifier(MissedTokenEstimator):
    """Tests the causes against one call's prefix matches, in order of precedence."""

    def verdict(self) -> MissClassification | None:
        self._calibrate()
        broken = self._broken_match()
        same = max([self.best, *self.matches], key=lambda m: min(m.same_bytes, self.reach_bytes))
        shared_bytes = min(same.same_bytes, self.reach_bytes)
        missed = self._missed_past_break(broken) if broken else 0
        if not missed:
            broken, missed = None, self._missed_within(shared_bytes)
        if not missed:
            return None
        found = self._never_cached(broken or same, missed)
        if found is None and (broken or same).settings and self._settings_cost(broken or same):
            found = self.settings_changed(broken or same, missed)
        if found is None and broken:
            found = self.rewritten(broken, missed)
        return found or self._stable_prefix_missed(self.best, missed)

    def _never_cached(self, match: PrefixMatch, missed: int) -> MissClassification | None:
        if self.read:
            return None
        prompt, wrote = self.now.prompt, bool(self.call.cache_write_tokens)
        is_exact = self.ruler.known_up_to(match.common_bytes) >= missed
        minimum = self.rule.minimum_tokens
        marked = bool(prompt.breakpoint_ttls_s) or not self.markers_decide
        # An estimate just above the minimum gives way to a provider that has never cached it.
        doubt = marked and not (is_exact or wrote or match.sent.cached_tokens)
        if missed < minimum * (_ESTIMATE_MARGIN if doubt else 1):
            if match.difference and match.difference.where != "messages" and wrote:
                return None  # What is left of an edited prompt is no repeated prefix.
            return MissClassification("below_minimum", missed, never_cached=True)
        if (
            wrote
            or prompt.breakpoint_ttls_s
            or not (self.rule.needs_marker or prompt.is_explicit_only)
        ):
            return None
        is_cold = not self.is_alive(match)
        grown = (self.sent.input_tokens or 0) - missed if match.is_thread else 0
        return MissClassification(
            "no_breakpoint",
            missed,
            never_cached=True,
            extra_write_tokens=grown + missed * is_cold,
            is_cold=is_cold,
        )

    def _settings_cost(self, match: PrefixMatch) -> bool:
        return match.usable_bytes < min(match.same_bytes, self.reach_bytes)

    def settings_changed(self, match: PrefixMatch, missed: int) -> MissClassification:
        return MissClassification("settings_changed", missed, detail=", ".join(match.settings))

    def rewritten(self, match: PrefixMatch, missed: int) -> MissClassification:
        difference = match.difference
        assert difference is not None
        in_static = match.sent.static_key != self.sent.static_key
        is_history = match.is_thread and not in_static
        cause: MissCause = "history_rewritten" if is_history else "prefix_changed"
        if in_static and (match.sent.owner, match.sent.version) != (
            self.sent.owner,
            self.sent.version,
        ):
            cause = "first_use"
        return MissClassification(
            cause,
            missed,
            difference.where,
            difference.change,
            difference.label,
            difference.index,
            difference.characters,
            difference.edit,
            is_provisional=in_static and cause == "prefix_changed",
        )

    def _stable_prefix_missed(self, match: PrefixMatch, missed: int) -> MissClassification | None:
        if (
            self.rule.needs_marker
            and match.is_thread
            and is_first_media_added(self.now, match.sent)
        ):
            return MissClassification("settings_changed", missed, detail="images")
        if self.by_blocks and not self._ends_at_a_write(match):
            return self._unmarked(match, missed)
        if self.markers_decide and self._is_beyond_look_back(match):
            return MissClassification(
                "breakpoint_misplaced", missed, "messages", detail="look_back"
            )
        if timed := self._by_time(match, missed):
            return timed
        earlier = match.sent
        if match.settings and all(m.settings or not self.is_alive(m) for m in self.matches):
            return self.settings_changed(match, missed)
        is_cut_short = earlier.static_key != self.sent.static_key and (
            match.same_bytes < self.reach_bytes
        )
        if match.difference and is_cut_short and not (self.read or earlier.was_read):
            return self._rewritten_whole(match, missed)
        never_cached = not (earlier.cached_tokens or earlier.was_read or self.sent.cached_tokens)
        if self.now.prompt.unobserved_parts or earlier.prompt.unobserved_parts:
            return MissClassification(
                "unknown", missed, detail="partial", never_cached=never_cached
            )
        return MissClassification(
            "downstream", missed, gap_s=self._gap_s(match), never_cached=never_cached
        )

    def _gap_s(self, match: PrefixMatch) -> int:
        return (self.call.start_us - match.sent.start_us) // SECOND_US

    def _by_time(self, match: PrefixMatch, missed: int) -> MissClassification | None:
        earlier = match.sent
        is_warm_part = min(match.usable_bytes, self.reach_bytes) <= earlier.warm_bytes
        if self.call.start_us < (earlier.warm_us if is_warm_part else earlier.ready_us):
            return MissClassification("concurrent", missed)
        if self.is_alive(match):
            return None
        gap_s, lifetime_s = self._gap_s(match), self.lifetime_s(match)
        return MissClassification("expired", missed, gap_s=gap_s, lifetime_s=lifetime_s)

    def _rewritten_whole(self, match: PrefixMatch, missed: int) -> MissClassification:
        """A difference near the end of a block, with the little that is the same after it."""
        common = self.ruler.estimate_tokens(min(match.common_bytes, self.reach_bytes))
        return self.rewritten(match, max(missed, self._rounded(common) - self.read))

    def _ends_at_a_write(self, match: PrefixMatch) -> bool:
        """Whether the earlier call left an entry that covers more than this call read."""
        old = match.sent.prompt
        if old.has_unobserved(UnobservedParts.BREAKPOINTS) or self.now.prompt.has_unobserved(
            UnobservedParts.BREAKPOINTS
        ):
            return True
        if not self.markers_decide and is_read_below_expected(
            self.read, self.static_tokens, self.rule
        ):
            return True
        block = self._written_block(match)
        if block is None:
            return False
        written = self.ruler.estimate_tokens(self.now.offsets[block + 1])
        is_exact = self.ruler.known_up_to(self.now.offsets[block + 1]) == written
        if written < self.rule.minimum_tokens and not self.read:
            return False
        return is_read_below_expected(self.read, written if is_exact else written // 2, self.rule)

    def _unmarked(self, match: PrefixMatch, missed: int) -> MissClassification | None:
        """The text is the same, but no entry ends within it."""
        difference = match.difference
        if difference and (match.is_thread or match.sent.static_key != self.sent.static_key):
            return self._rewritten_whole(match, missed)
        if match.sent.owner != self.sent.owner or not (
            match.sent.prompt.breakpoint_ttls_s or not self.markers_decide
        ):
            return MissClassification("first_use", missed)
        if missed < _LEAST_UNMARKED_TOKENS:
            return None
        # Where the provider puts its own breakpoint matters only to a call that could have hit.
        is_implicit = not match.sent.prompt.breakpoint_ttls_s
        if is_implicit and (timed := self._by_time(match, missed)):
            return timed
        prompt, index = self.now.prompt, min(match.blocks, self.now.prompt.block_count - 1)
        block = prompt.get_block(index)
        place = block.label
        if block.part == "messages" and not prompt.block_flags[index] & layout.STARTS_MESSAGE:
            place = f"a later part of {place}"
        is_inside = 2 * (match.same_bytes - self.now.offsets[index]) > match.same_bytes
        detail = "inside" if is_inside else "implicit" if is_implicit else None
        return MissClassification(
            "breakpoint_misplaced", missed, block.part, None, place, index, None, detail
        )

    def _is_beyond_look_back(self, match: PrefixMatch) -> bool:
        written, limit = self._written_block(match), self.rule.look_back_blocks
        if written is None or limit is None or not self.now.prompt.breakpoint_ttls_s:
            return False
        nearest = min(block for block in self.now.prompt.breakpoint_ttls_s if block >= written)
        kinds = (
            tag & layout.KIND_MASK for tag in self.now.prompt.block_flags[written + 1 : nearest + 1]
        )
        positions = sum(1 if kind in _TOOL_RUNS else len([*run]) for kind, run in groupby(kinds))
        return positions >= limit
