"""Conversion of flat token count columns to a usage object."""

from collections.abc import Collection, Mapping
from typing import Any, Final

from cachewatch.call import BadRecordError

# Column names, in lower case and without punctuation, by token role. The suffix of a role says
# whether `input_tokens` excludes or includes the role's tokens.
_COLUMNS_BY_ROLE: Final = {
    "uncached": "uncachedtokens uncachedinputtokens uncached",
    "total_input": "prompttokens totalinputtokens",
    "input": "inputtokens",
    "read": "cachereadtokens cacheread",
    "read_excluded": "cachereadinputtokens",  # Anthropic and Bedrock
    "read_included": "cachedtokens cachedinputtokens inputcachedtokens promptcachehittokens "
    "prompttokensdetailscachedtokens inputtokensdetailscachedtokens",  # OpenAI-compatible APIs
    "write": "cachewritetokens cachecreationtokens cachewrite "
    "prompttokensdetailscachewritetokens inputtokensdetailscachewritetokens",
    "write_excluded": "cachecreationinputtokens cachewriteinputtokens",
    "write_5m": "cachewrite5mtokens ephemeral5minputtokens cachecreationephemeral5minputtokens",
    "write_1h": "cachewrite1htokens ephemeral1hinputtokens cachecreationephemeral1hinputtokens",
    "write_12h": "cachewrite12htokens",
    "unreported": "unreportedinputtokens",
    "output": "outputtokens completiontokens",
    "total": "totaltokens",
}
_GEMINI_USAGE_KEYS: Final = (
    "promptTokenCount",
    "cachedContentTokenCount",
    "candidatesTokenCount",
    "thoughtsTokenCount",
    "toolUsePromptTokenCount",
)
TOKEN_ROLE_BY_COLUMN: Final = {
    column: role for role, columns in _COLUMNS_BY_ROLE.items() for column in columns.split()
} | {name.lower(): name for name in _GEMINI_USAGE_KEYS}

_INPUT_ROLES: Final = frozenset(
    {"uncached", "total_input", "input", "unreported", "promptTokenCount"}
)
_EXCLUDED_CACHE_ROLES: Final = frozenset({"read_excluded", "write_excluded"})
_AMBIGUOUS_INPUT_MESSAGE: Final = (
    "input_tokens may or may not include cache read and cache write tokens: name the column "
    "uncached_tokens if it excludes them, or total_input_tokens if it includes them"
)


def check_token_columns(roles: Collection[str]) -> None:
    """Raise `BadRecordError` if `roles` has no input token count, or only an ambiguous one."""
    if _INPUT_ROLES.isdisjoint(roles):
        raise BadRecordError("usage is missing (use null for a call that returned no usage)")
    disambiguating_roles = {
        "uncached",
        "total_input",
        "total",
        "read_included",
        *_EXCLUDED_CACHE_ROLES,
    }
    has_cache_role = "read" in roles or "write" in roles
    if "input" in roles and has_cache_role and disambiguating_roles.isdisjoint(roles):
        raise BadRecordError(_AMBIGUOUS_INPUT_MESSAGE)


def build_usage(tokens_by_role: Mapping[str, int]) -> dict[str, Any] | None:
    """Build a usage object for one row. `tokens_by_role` omits the roles of empty cells."""
    if not tokens_by_role:
        return None
    if "promptTokenCount" in tokens_by_role:
        return {name: tokens_by_role[name] for name in _GEMINI_USAGE_KEYS if name in tokens_by_role}
    get_tokens = tokens_by_role.get
    read_tokens = get_tokens("read", get_tokens("read_excluded", get_tokens("read_included")))
    write_tokens = get_tokens("write", get_tokens("write_excluded"))
    if write_tokens is None:
        write_tokens = (
            get_tokens("write_5m", 0) + get_tokens("write_1h", 0) + get_tokens("write_12h", 0)
        )
    cache_tokens = (read_tokens or 0) + write_tokens
    return {
        "uncached_tokens": _compute_uncached_tokens(tokens_by_role, cache_tokens),
        "cache_read_tokens": read_tokens,
        "cache_write_tokens": write_tokens,
        "cache_write_1h_tokens": get_tokens("write_1h"),
        "cache_write_12h_tokens": get_tokens("write_12h"),
        "unreported_input_tokens": get_tokens("unreported"),
        "output_tokens": get_tokens("output"),
    }


def _compute_uncached_tokens(tokens_by_role: Mapping[str, int], cache_tokens: int) -> int | None:
    if "uncached" in tokens_by_role:
        return tokens_by_role["uncached"]
    input_tokens = tokens_by_role.get("total_input", tokens_by_role.get("input"))
    if input_tokens is None or not cache_tokens:
        return input_tokens
    if "total_input" not in tokens_by_role and not _is_cache_included(tokens_by_role, cache_tokens):
        return input_tokens
    if input_tokens < cache_tokens:
        raise BadRecordError(
            f"the input token count ({input_tokens}) is less than the cache read and cache write "
            f"tokens that it includes ({cache_tokens}); if it excludes them, name the column "
            "uncached_tokens"
        )
    return input_tokens - cache_tokens


def _is_cache_included(tokens_by_role: Mapping[str, int], cache_tokens: int) -> bool:
    """Infer whether `input_tokens` includes `cache_tokens`, from the other names or the total."""
    has_excluded_role = not _EXCLUDED_CACHE_ROLES.isdisjoint(tokens_by_role)
    has_included_role = "read_included" in tokens_by_role
    if has_excluded_role != has_included_role:
        return has_included_role
    input_tokens = tokens_by_role["input"]
    remaining_tokens = (
        tokens_by_role.get("total", -1) - input_tokens - tokens_by_role.get("output", 0)
    )
    # Some tools sum only input and output, whether or not the input includes the cache tokens.
    if remaining_tokens == cache_tokens or (remaining_tokens == 0 and input_tokens >= cache_tokens):
        return remaining_tokens == 0
    raise BadRecordError(_AMBIGUOUS_INPUT_MESSAGE)
