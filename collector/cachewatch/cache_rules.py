"""The prompt cache behaviour of each provider and model, as a table that settings can override."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Final

TOOLS_FIRST_ORDER: Final = ("tools", "system", "messages")
SYSTEM_FIRST_ORDER: Final = ("system", "tools", "messages")
# The TTLs of the earlier OpenAI models. "24h" is an upper bound: entries are often evicted after 30
# minutes.
OPENAI_RETENTION_TTLS_S: Final = (300, 86400)
_OPENAI_TYPICAL_TTL_S: Final = 1800


@dataclass(frozen=True)
class CacheRule:
    """The cache behaviour of one model. The defaults describe an unknown cache."""

    minimum_tokens: int = 0
    # The available TTLs, default first. Empty means that entries last until evicted.
    lifetimes_s: tuple[int, ...] = ()
    needs_marker: bool = False  # Nothing is cached without a cache breakpoint.
    # How many blocks before a breakpoint the provider searches for an earlier cache write.
    look_back_blocks: int | None = None
    step_tokens: int = 1  # Cache reads are rounded down to a multiple of this.
    best_effort: bool = True  # An unexpired prefix may still miss.
    order: tuple[str, ...] = TOOLS_FIRST_ORDER

    @property
    def default_ttl_s(self) -> int | None:
        return self.lifetimes_s[0] if self.lifetimes_s else None

    def get_effective_ttl_s(self, requested_ttl_s: int | None) -> int | None:
        """Return how long an entry reliably stays cached if a request sets `requested_ttl_s`."""
        is_upper_bound = (
            requested_ttl_s == OPENAI_RETENTION_TTLS_S[-1]
            and self.lifetimes_s == OPENAI_RETENTION_TTLS_S
        )
        return _OPENAI_TYPICAL_TTL_S if is_upper_bound else requested_ttl_s


@dataclass(frozen=True)
class RuleOverride:
    """Rule fields to apply to the calls that match the `provider` and `model` patterns.

    Fields that are None are not applied. A pattern has shell wildcards and `|` between
    alternatives. Matching ignores case and treats a dot as a hyphen, because gateways use both
    spellings of a model name.
    """

    provider: str = "*"
    model: str = "*"
    minimum_tokens: int | None = None
    lifetimes_s: tuple[int, ...] | None = None
    needs_marker: bool | None = None
    look_back_blocks: int | None = None
    step_tokens: int | None = None
    best_effort: bool | None = None
    order: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.minimum_tokens is not None and self.minimum_tokens < 0:
            raise ValueError(f"minimum_tokens must not be negative, but is {self.minimum_tokens}")
        for name in ("step_tokens", "look_back_blocks"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, but is {getattr(self, name)}")
        if any(ttl_s < 1 for ttl_s in self.lifetimes_s or ()):
            raise ValueError("every TTL in lifetimes_s must be at least 1 second")
        if self.order is not None and tuple(self.order) not in (
            TOOLS_FIRST_ORDER,
            SYSTEM_FIRST_ORDER,
        ):
            raise ValueError(
                f"order must be {list(TOOLS_FIRST_ORDER)} or {list(SYSTEM_FIRST_ORDER)}"
            )


def _make_breakpoint_rule(provider: str = "*", model: str = "*") -> RuleOverride:
    return RuleOverride(provider, model, 1024, (300, 3600), True, 20, 1, False)


def _make_automatic_rule(
    provider: str, model: str, minimum_tokens: int, ttls_s: tuple[int, ...], step_tokens: int
) -> RuleOverride:
    return RuleOverride(provider, model, minimum_tokens, ttls_s, False, None, step_tokens, True)


# Every matching rule is applied in order, so later rules override earlier ones.
BUILTIN_RULES: Final = (
    _make_breakpoint_rule(provider="anthropic|bedrock"),
    _make_automatic_rule("openai|azure", "*", 1024, OPENAI_RETENTION_TTLS_S, 128),
    _make_automatic_rule(
        "*", "*gpt-[345]*|o[134]|o[134]-*|*/o[134]*", 1024, OPENAI_RETENTION_TTLS_S, 128
    ),
    _make_automatic_rule("*", "*gpt-5-[6-9]*|*gpt-[6-9]*", 1024, (1800, 43200), 128),
    _make_automatic_rule("gemini|vertex", "*", 4096, (), 1),
    _make_automatic_rule("*", "*gemini*", 4096, (), 1),
    RuleOverride(model="*gemini-2*", minimum_tokens=2048),
    _make_automatic_rule("deepseek", "*", 128, (), 128),
    _make_automatic_rule("*", "*deepseek*", 128, (), 128),
    _make_automatic_rule("xai", "*", 64, (), 64),
    _make_automatic_rule("*", "*grok*", 64, (), 64),
    _make_automatic_rule("groq", "*", 0, (7200,), 1),
    _make_breakpoint_rule(model="*claude*"),
    RuleOverride(model="*nova-*", lifetimes_s=(300,)),
    RuleOverride(model="*opus-4-7*|*haiku-3*|*3-5-haiku*|*3-haiku*", minimum_tokens=2048),
    RuleOverride("bedrock", "*opus-4-7*", minimum_tokens=4096),
    RuleOverride(model="*opus-4-[56]*|*haiku-4-5*|*4-5-haiku*|*4-[56]-opus*", minimum_tokens=4096),
    RuleOverride(
        model="*opus-5*|*sonnet-5-5*|*haiku-5-5*|*claude-fable*|*mythos-5*", minimum_tokens=512
    ),
    _make_automatic_rule("vllm", "*", 16, (), 16),
    _make_automatic_rule("llamacpp|sglang|ollama", "*", 0, (), 1),
    _make_automatic_rule("*", "*.gguf", 0, (), 1),
)


class CacheRules:
    def __init__(self, overrides: Sequence[RuleOverride] = ()) -> None:
        self.overrides = tuple(overrides)
        self._rule_by_provider_and_model: dict[tuple[str, str], CacheRule] = {}

    @property
    def revision(self) -> str:
        """A key that changes with any rule, to invalidate results derived from the rules."""
        return repr((BUILTIN_RULES, self.overrides))

    def get_rule(self, provider: str, model: str) -> CacheRule:
        rule = self._rule_by_provider_and_model.get((provider, model))
        if rule is None:
            rule = CacheRule()
            for override in (*BUILTIN_RULES, *self.overrides):
                if _matches_pattern(provider, override.provider) and _matches_pattern(
                    model, override.model
                ):
                    rule = _apply_override(override, rule)
            self._rule_by_provider_and_model[provider, model] = rule
        return rule


def _matches_pattern(name: str, patterns: str) -> bool:
    name, patterns = (text.lower().replace(".", "-") for text in (name, patterns))
    return any(fnmatchcase(name, pattern) for pattern in patterns.split("|"))


def _apply_override(override: RuleOverride, rule: CacheRule) -> CacheRule:
    changes: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in asdict(override).items()
        if value is not None and name not in ("provider", "model")
    }
    return replace(rule, **changes)
