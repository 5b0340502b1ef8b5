"""The tokens that a fingerprinted call could have read from the cache but did not."""

from typing import Final

from cachewatch.cache_rules import CacheRule
from cachewatch.call import Call
from cachewatch.fingerprint import Fingerprint, UnobservedParts
from cachewatch_analysis.misses.call_classification import (
    MIN_MISSED_TOKENS,
    MIN_PREFIX_TOKENS,
    has_expired,
    is_read_below_expected,
)
from cachewatch_analysis.misses.classifier_state import IndexedPrompt, PrefixUsage
from cachewatch_analysis.misses.prefix_matching import PrefixMatch, PromptLayout
from cachewatch_analysis.misses.token_estimation import TokenEstimator

# Text that one-off questions merely have in common counts once it is worth moving forward.
_LEAST_STRANDED_OPENING_TOKENS: Final = 1024


class MissedTokenEstimator:
    """Estimates one call's missed tokens from its prefix matches with earlier calls."""

    def __init__(
        self,
        call: Call,
        rule: CacheRule,
        now: PromptLayout,
        sent: IndexedPrompt,
        matches: list[PrefixMatch],
        static: PrefixUsage,
    ) -> None:
        self.call, self.rule, self.now, self.sent, self.matches = call, rule, now, sent, matches
        self.static_tokens = static.read_tokens  # What the static part alone was seen to read.
        self.has_been_read = static.cached_tokens > 0
        self.read = call.cache_read_tokens or 0
        prompt = now.prompt
        self.markers_decide = (
            rule.needs_marker or prompt.is_explicit_only
        ) and not prompt.has_unobserved(UnobservedParts.BREAKPOINTS)
        # Where a cache writes whole blocks and says so, its counts are exact at a block's end.
        self.by_blocks = self.markers_decide or bool(call.cache_write_tokens)
        self.reach_bytes = self._cached_bytes(prompt, now.offsets)
        self.ruler = TokenEstimator(
            now.offsets[-1], sent.input_tokens or 0, has_media=now.has_media
        )
        self.best = max(matches, key=self._rank) if len(matches) > 1 else matches[0]

    def _cached_bytes(self, prompt: Fingerprint, offsets: list[int]) -> int:
        if self.markers_decide and prompt.breakpoint_ttls_s:
            return offsets[min(max(prompt.breakpoint_ttls_s) + 1, len(offsets) - 1)]
        return offsets[-1]

    def _rank(self, match: PrefixMatch) -> tuple[int, bool, bool, int]:
        usable_bytes = min(match.usable_bytes, self.reach_bytes)
        is_marked = self.markers_decide and self._written_block(match) is not None
        return usable_bytes, self.is_alive(match), is_marked, match.sent.start_us

    def _calibrate(self) -> None:
        ruler, offsets = self.ruler, self.now.offsets
        if self.markers_decide and self.now.prompt.breakpoint_ttls_s and self.sent.cached_tokens:
            ruler.add_known_count(self.reach_bytes, self.sent.cached_tokens)
        for match in self.matches:
            earlier, old = match.sent, match.sent.prompt
            if earlier.model != self.sent.model or earlier.input_tokens is None:
                continue
            if self.markers_decide and earlier.cached_tokens and old.breakpoint_ttls_s:
                if max(old.breakpoint_ttls_s) < match.blocks:
                    ruler.add_known_count(
                        offsets[max(old.breakpoint_ttls_s) + 1], earlier.cached_tokens
                    )
            elif match.blocks == old.block_count:
                ruler.add_known_count(offsets[old.block_count], earlier.input_tokens)
        if self.static_tokens:
            ruler.add_known_count(self.now.static_bytes, self.static_tokens)

    def _broken_match(self) -> PrefixMatch | None:
        """The earlier prompt with the most in common beyond a difference."""
        reach, best_bytes = self.reach_bytes, self.best.usable_bytes
        broken = [
            match
            for match in self.matches
            if match.stranded_bytes > 0 and min(match.common_bytes, reach) > best_bytes
        ]
        if not broken:
            return None
        # Among near equals, the latest of the same release shows what keeps changing.
        most = max(min(match.common_bytes, reach) for match in broken)
        return max(
            (match for match in broken if min(match.common_bytes, reach) >= 0.97 * most),
            key=lambda m: (
                m.sent.version == self.sent.version,
                m.is_thread,
                m.difference is not None and m.difference.change != "text",
                m.sent.start_us,
            ),
        )

    def _missed_past_break(self, match: PrefixMatch) -> int:
        tokens = self.ruler.estimate_tokens
        common_bytes = min(match.common_bytes, self.reach_bytes)
        same_bytes = max(match.same_bytes, self.best.usable_bytes)
        earlier = match.sent
        had = earlier.cached_tokens if self.markers_decide else earlier.input_tokens or 0
        if (
            match.is_thread
            and tokens(same_bytes) < self.read
            and is_read_below_expected(self.read, had, self.rule)
        ):
            # It read less than the turn before left, so its read ends at the difference.
            self.ruler.add_known_count(same_bytes, self.read)
        break_bytes = max(match.common_bytes - match.stranded_bytes, same_bytes)
        common, stranded = tokens(common_bytes), tokens(common_bytes) - tokens(break_bytes)
        is_opening = match.sent.static_key == self.sent.static_key and not match.is_thread
        least = _LEAST_STRANDED_OPENING_TOKENS if is_opening else MIN_MISSED_TOKENS
        if stranded < max(least, self.rule.step_tokens):
            return 0
        if self.read < 0.8 * tokens(same_bytes) or not self.read:
            return max(self._rounded(common) - self.read, 0)
        # It read about as far as the difference, unless a call that was not seen took it further.
        unread = tokens(self.reach_bytes) - self.read
        if unread < 0.7 * (tokens(self.reach_bytes) - tokens(break_bytes)):
            return 0
        return min(max(common - self.read, stranded), common - tokens(same_bytes), unread)

    def _missed_within(self, shared_bytes: int) -> int:
        if self.by_blocks and self.read:
            shared_bytes = self.now.offsets[self.now.blocks_within(shared_bytes)]
        expected = self.ruler.estimate_tokens(shared_bytes)
        if not self.read and expected < self.rule.minimum_tokens:
            return expected if self._is_too_short_to_ever_cache(expected) else 0
        # Only half of what is estimated, beyond the last exact count, is taken as certain.
        certain = (self.ruler.known_up_to(shared_bytes) + expected) // 2
        is_short = is_read_below_expected(self.read, certain, self.rule)
        return max(self._rounded(expected) - self.read, 0) if is_short else 0

    def _is_too_short_to_ever_cache(self, shared_tokens: int) -> bool:
        """False for the short instructions before a document or conversation that does cache."""
        tokens, prompt = self.sent.input_tokens or 0, self.now.prompt
        if tokens < self.rule.minimum_tokens or (
            self.markers_decide and not self.sent.cached_tokens
        ):
            return shared_tokens >= MIN_PREFIX_TOKENS
        marks_a_document = (
            bool(prompt.breakpoint_ttls_s)
            and max(prompt.breakpoint_ttls_s) < prompt.block_count - 1
        )
        is_sizeable = 4 * shared_tokens >= self.rule.minimum_tokens
        return is_sizeable and not (self.has_been_read or marks_a_document)

    def _rounded(self, tokens: int) -> int:
        if self.by_blocks or tokens < self.rule.minimum_tokens:
            return tokens
        return tokens - tokens % self.rule.step_tokens

    def _written_block(self, match: PrefixMatch) -> int | None:
        old = match.sent.prompt
        usable = min(
            match.blocks, self.now.blocks_within(min(match.usable_bytes, self.reach_bytes))
        )
        marks = (
            [*old.breakpoint_ttls_s]
            if self.markers_decide
            else [*old.breakpoint_ttls_s, old.block_count - 1]
        )
        return max((block for block in marks if block < usable), default=None)

    def lifetime_s(self, match: PrefixMatch) -> int | None:
        markers = match.sent.prompt.breakpoint_ttls_s
        if markers and any(markers.values()) and (block := self._written_block(match)) is not None:
            return markers.get(block) or self.rule.default_ttl_s
        return match.sent.lifetime_s

    def is_alive(self, match: PrefixMatch) -> bool:
        return not has_expired(self.call.start_us - match.sent.start_us, self.lifetime_s(match))
