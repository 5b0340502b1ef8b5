"""The `cachewatch diff` command."""

import json
from pathlib import Path
from typing import Annotated, Final

from typer import Argument

from cachewatch.cache_rules import CacheRules
from cachewatch.call import UNKNOWN, BadRecordError, Call, get_now_us
from cachewatch.limits import MAX_BODY_BYTES
from cachewatch.prompt_diff import (
    PromptDiff,
    RequestSnapshot,
    compute_prompt_diff,
    format_prompt_diff,
)
from cachewatch.text import escape_control_characters
from cachewatch_analysis.formatting import format_usd
from cachewatch_analysis.prices import PriceResolver
from cachewatch_analysis.prices.rates import get_cache_write_rate
from cachewatch_app import options
from cachewatch_app.errors import UserError
from cachewatch_app.serializers.analysis import serialize_diff
from cachewatch_app.settings import load_settings
from cachewatch_app.terminal import print_json

# The key of the request in a line of a call log, an OpenAI batch and an Anthropic batch.
_WRAPPER_KEYS: Final = ("request", "body", "params")


def run_command(
    first_path: Annotated[Path, Argument(metavar="a", help="The earlier request body, as JSON.")],
    second_path: Annotated[Path, Argument(metavar="b", help="The later request body, as JSON.")],
    as_json: options.JsonOption = False,
) -> None:
    """Show where two request bodies first differ in cache order, and what that costs."""
    first, second = _read_request(first_path), _read_request(second_path)
    settings = load_settings()
    price_resolver = PriceResolver(settings.prices, settings.aliases)
    second.model = price_resolver.resolve_model_alias(second.model)
    diff = compute_prompt_diff(first, second, CacheRules(settings.cache_rules))
    extra_cost_usd = _compute_extra_cost_usd(diff, second, price_resolver)
    if as_json:
        print_json(serialize_diff(diff, extra_cost_usd))
        return
    print(*format_prompt_diff(diff), sep="\n")
    if extra_cost_usd:
        print(f"That costs about {format_usd(extra_cost_usd * 1000)} for every 1,000 such calls.")
    elif extra_cost_usd is None:
        message = f"The cost is unknown: the model ({second.model}) has no known price."
        print(escape_control_characters(message))


def _read_request(path: Path) -> RequestSnapshot:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BODY_BYTES + 1)
        if len(content) > MAX_BODY_BYTES:
            raise BadRecordError(f"larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
        body = json.loads(content)  # Detects UTF-8, UTF-16 and UTF-32, with or without a BOM.
        if not isinstance(body, dict):
            raise BadRecordError(
                'a request body must be a JSON object, such as {"messages": [...]}'
            )
        return RequestSnapshot(
            next((body[key] for key in _WRAPPER_KEYS if isinstance(body.get(key), dict)), body)
        )
    except OSError as error:
        cause = error.strerror
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
    except UnicodeDecodeError:
        cause = "not UTF-8 or UTF-16 text. Save the file in one of those encodings."
    except RecursionError:
        cause = "nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise UserError(escape_control_characters(f"{path}: {cause}"))


def _compute_extra_cost_usd(
    diff: PromptDiff, request: RequestSnapshot, price_resolver: PriceResolver
) -> float | None:
    """Price the invalidated tokens as cache writes at the longest TTL, less cache reads.

    Return None if the model has no price.
    """
    if not diff.lost_tokens:
        return 0.0
    call = Call("", get_now_us(), provider=UNKNOWN, model=request.model)
    call.unreported_input_tokens = diff.prompt_tokens
    if (rates := price_resolver.get_rates(call)) is None:
        return None
    fingerprint = request.fingerprint
    ttl_s = max([fingerprint.ttl_s or 0, *fingerprint.breakpoint_ttls_s.values()])
    return diff.lost_tokens * (get_cache_write_rate(rates, ttl_s) - rates.read)
