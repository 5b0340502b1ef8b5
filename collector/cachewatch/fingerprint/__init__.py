"""Prompt fingerprints: hashes and sizes that let prompts be compared without their text."""

from cachewatch.fingerprint.builder import fill_fingerprint, fingerprint_of
from cachewatch.fingerprint.comparison import (
    ChangeKind,
    PromptComparison,
    PromptDifference,
    compare,
)
from cachewatch.fingerprint.decoding import Fingerprint, FingerprintBlock, decode_fingerprint
from cachewatch.fingerprint.keyed_hashing import KeyedHasher
from cachewatch.fingerprint.layout import BlockKind, PromptPart, UnobservedParts
from cachewatch.fingerprint.request import SplitPrompt, split_request
from cachewatch.fingerprint.text_blocks import TextBlock

__all__ = [
    "BlockKind",
    "ChangeKind",
    "Fingerprint",
    "FingerprintBlock",
    "KeyedHasher",
    "PromptComparison",
    "PromptDifference",
    "PromptPart",
    "SplitPrompt",
    "TextBlock",
    "UnobservedParts",
    "compare",
    "decode_fingerprint",
    "fill_fingerprint",
    "fingerprint_of",
    "split_request",
]
