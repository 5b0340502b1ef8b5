"""Queries that read individual calls. `narrow_to_recent_calls` bounds their cost."""

from typing import Final

import numpy as np
from msgspec import Struct
from sqlalchemy import case, func, select

from cachewatch.call import Call
from cachewatch_analysis import rollup
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import compute_fraction
from cachewatch_ingest.store.schema import calls

MAX_PROMPT_HASHES: Final = 1000
_INPUT_TOKENS: Final = (
    calls.c.cache_read_tokens
    + func.coalesce(calls.c.cache_write_tokens, 0)
    + func.coalesce(calls.c.uncached_tokens, 0)
)


class PromptHashUsage(Struct, frozen=True):
    prompt_hash: str
    first_us: int
    last_us: int
    call_count: int
    reads_per_write: float | None  # Cache read over cache write tokens. None without writes.
    hit_ratio: float | None


class PromptHashReport(Struct, frozen=True):
    top_prompts: list[PromptHashUsage]
    distinct_count: int
    single_use_count: int


class TtftPercentiles(Struct, frozen=True):
    """Time to first token."""

    call_count: int
    median_ms: float
    p90_ms: float


class TtftComparison(Struct, frozen=True):
    """A call counts as a hit if at least half of its input tokens are cache reads."""

    hits: TtftPercentiles | None
    misses: TtftPercentiles | None


class PricedCall(Struct, frozen=True):
    call: Call
    hit_ratio: float | None
    input_cost_usd: float | None


def narrow_to_recent_calls(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> CallFilter:
    """If `call_filter` matches very many calls, narrow it to the hours of the latest ones."""
    rollup.refresh_rollup(analysis_context)
    return rollup.query_recent_windows(analysis_context, call_filter)[0]


def query_prompt_hashes(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> PromptHashReport:
    groups = (
        select(
            calls.c.prompt_hash,
            func.min(calls.c.start_us).label("first_us"),
            func.max(calls.c.start_us).label("last_us"),
            func.count().label("call_count"),
            func.coalesce(func.sum(calls.c.cache_read_tokens), 0).label("read_tokens"),
            func.coalesce(func.sum(calls.c.cache_write_tokens), 0).label("write_tokens"),
            func.coalesce(func.sum(_INPUT_TOKENS), 0).label("input_tokens"),
        )
        .where(call_filter.build_condition(calls), calls.c.prompt_hash.is_not(None))
        .group_by(calls.c.prompt_hash)
        .subquery()
    )
    # The last two columns are `distinct_count` and `single_use_count`, repeated in every row.
    rows = analysis_context.store.db.fetch_rows(
        select(
            groups,
            func.count().over(),
            func.sum(case((groups.c.call_count == 1, 1), else_=0)).over(),
        )
        .order_by(groups.c.call_count.desc(), groups.c.last_us.desc(), groups.c.prompt_hash)
        .limit(MAX_PROMPT_HASHES)
    )
    top_prompts = [
        PromptHashUsage(
            prompt_hash,
            first_us,
            last_us,
            call_count,
            compute_fraction(read_tokens, write_tokens),
            compute_fraction(read_tokens, input_tokens),
        )
        for prompt_hash, first_us, last_us, call_count, read_tokens, write_tokens, input_tokens in (
            row[:-2] for row in rows
        )
    ]
    return PromptHashReport(top_prompts, *(rows[0][-2:] if rows else (0, 0)))


def query_ttft_comparison(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> TtftComparison:
    is_hit = case((calls.c.cache_read_tokens * 2 >= _INPUT_TOKENS, 1), else_=0)
    table = analysis_context.store.db.fetch_arrow(
        select(calls.c.ttft_ms, is_hit).where(
            call_filter.build_condition(calls), calls.c.ttft_ms.is_not(None), _INPUT_TOKENS > 0
        )
    )
    ttft_ms, hit_flags = (column.to_numpy() for column in table.columns)
    return TtftComparison(
        *(
            TtftPercentiles(len(samples_ms), *np.percentile(samples_ms, (50, 90)).tolist())
            if len(samples_ms)
            else None
            for samples_ms in (ttft_ms[hit_flags == 1], ttft_ms[hit_flags == 0])
        )
    )


def query_latest_calls(
    analysis_context: AnalysisContext, call_filter: CallFilter, limit: int
) -> list[PricedCall]:
    """Return the latest `limit` calls, newest first."""
    condition, newest_first = call_filter.build_condition(calls), calls.c.start_us.desc()
    # Find the oldest start time first, so that the wide columns of older rows are not read.
    starts = analysis_context.store.db.fetch_rows(
        select(calls.c.start_us).where(condition).order_by(newest_first).limit(limit)
    )
    if not starts:
        return []
    condition &= calls.c.start_us >= starts[-1][0]
    batches = analysis_context.store.scan_calls(
        condition, order_by=(newest_first, calls.c.key), limit=limit
    )
    return [_build_priced_call(analysis_context, call) for batch in batches for call in batch]


def _build_priced_call(analysis_context: AnalysisContext, call: Call) -> PricedCall:
    if call.cache_read_tokens is None:
        return PricedCall(call, None, None)
    rates = analysis_context.prices.get_rates(call)
    hit_ratio = compute_fraction(call.cache_read_tokens, call.input_tokens or 0)
    return PricedCall(call, hit_ratio, rates.compute_input_cost_usd(call) if rates else None)
