"""Conversion of a byte offset in a prompt to a token offset, using the provider's token counts."""

from itertools import pairwise
from typing import Final

# With an image or a file in the prompt, the total says little about the text around it.
_MOST_TOKENS_PER_BYTE_BESIDE_MEDIA: Final = 0.28


class TokenEstimator:
    """Interpolates linearly between the byte offsets whose token counts are known."""

    def __init__(self, size_bytes: int, input_tokens: int, *, has_media: bool) -> None:
        self._known = {0: 0, size_bytes: input_tokens}
        self._has_media = has_media

    def add_known_count(self, offset_bytes: int, tokens: int) -> None:
        """Adds a known count, unless it contradicts those known already."""
        for offset, known in self._known.items():
            if offset == offset_bytes or (offset < offset_bytes) != (known < tokens):
                return
        self._known[offset_bytes] = tokens

    def known_up_to(self, offset_bytes: int) -> int:
        return max(tokens for offset, tokens in self._known.items() if offset <= offset_bytes)

    def estimate_tokens(self, offset_bytes: int) -> int:
        if offset_bytes in self._known:
            return self._known[offset_bytes]
        for (start, low), (end, high) in pairwise(sorted(self._known.items())):
            if offset_bytes < end:
                rate = (high - low) / (end - start)
                if self._has_media:
                    rate = min(rate, _MOST_TOKENS_PER_BYTE_BESIDE_MEDIA)
                return low + round((offset_bytes - start) * rate)
        return max(self._known.values())
