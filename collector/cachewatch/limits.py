"""Limits on input, each well above real usage. docs/limits.md says what happens beyond them.

The limits on distinct label values are in `dimensions`.
"""

from typing import Final

# OTLP's recommendation. It also limits the decompressed size.
MAX_BODY_BYTES: Final = 64 * 1024 * 1024
MAX_NESTING_DEPTH: Final = 200
MAX_LABEL_CHARS: Final = 1024  # Response ids from gateways and ARNs reach several hundred.
MAX_TOKENS: Final = 1_000_000_000
MAX_DURATION_MS: Final = 30 * 24 * 3600 * 1000
MAX_COST_USD: Final = 1_000_000
MAX_FINGERPRINT_BYTES: Final = 4 * 1024 * 1024

# The year 2000. An earlier timestamp indicates a wrong unit or an unset clock.
MIN_TIMESTAMP_US: Final = 946_684_800_000_000
# The year 2100, because dates in shared logs are often shifted.
MAX_TIMESTAMP_US: Final = 4_102_444_800_000_000
MAX_DAYS_AHEAD: Final = 366  # Applies to calls that are reported in real time.
