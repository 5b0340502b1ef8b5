from datetime import UTC, date, datetime

import pytest
from genai_prices import Usage, calc_price
from hypothesis import given, settings
from hypothesis import strategies as st

from cachewatch.call import DAY_US, MINUTE_US
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.prices import CustomPrice, PriceResolver
from cachewatch_analysis.prices.rates import round_usd
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import query_usage_report
from tests.support.calls import NOON_US, make_call


def make_call_with_tokens(uncached_tokens, read_tokens, write_tokens, **fields):
    return make_call(
        uncached_tokens=uncached_tokens,
        cache_read_tokens=read_tokens,
        cache_write_tokens=write_tokens,
        **fields,
    )


def store_and_sum_calls(analysis_context, calls):
    analysis_context.store.add_calls(calls)
    return query_usage_report(analysis_context, CallFilter()).total


def get_input_usd_per_mtok(call, resolver=None):
    rates = (resolver or PriceResolver()).get_rates(call)
    return rates and round(rates.input * 1e6, 6)


def test_reference_call_has_expected_cost_and_savings(analysis_context):
    totals = store_and_sum_calls(analysis_context, [make_call()])
    assert (totals.hit_ratio, totals.input_cost_usd, totals.saved_usd) == (0.8, 0.00915, 0.02085)


@pytest.mark.parametrize(
    ("token_counts", "usd_per_million_calls"),
    [((2000, 0, 0), 6000), ((200, 1800, 0), 1140), ((200, 0, 1800), 7350)],
)
@pytest.mark.duckdb_only
def test_cost_of_many_short_calls_is_exact(analysis_context, token_counts, usd_per_million_calls):
    totals = store_and_sum_calls(
        analysis_context, [make_call_with_tokens(*token_counts) for _ in range(1000)]
    )
    assert totals.input_cost_usd == usd_per_million_calls / 1000


@pytest.mark.parametrize(
    ("call_count", "saved_percent"),
    [(1, -24.4), (2, 31.7), (3, 50.4), (10, 76.6), (100, 86.7), (1000, 87.7)],
)
@pytest.mark.duckdb_only
def test_savings_grow_with_reads_of_one_cache_write(analysis_context, call_count, saved_percent):
    read_calls = [make_call_with_tokens(500, 20_000, 0) for _ in range(call_count - 1)]
    totals = store_and_sum_calls(
        analysis_context, [make_call_with_tokens(500, 0, 20_000), *read_calls]
    )
    assert round(100 * totals.saved_usd / totals.input_cost_without_cache_usd, 1) == saved_percent


@pytest.mark.parametrize(("read_count", "cost_multiple"), [(0, 1.25), (1, 1.35), (9, 2.15)])
@pytest.mark.duckdb_only
def test_cost_of_one_write_and_reads_is_multiple_of_input_price(
    analysis_context, read_count, cost_multiple
):
    totals = store_and_sum_calls(
        analysis_context,
        [
            make_call_with_tokens(0, 0, 10_000),
            *(make_call_with_tokens(0, 10_000, 0) for _ in range(read_count)),
        ],
    )
    assert totals.input_cost_usd == round(0.03 * cost_multiple, 10)


@pytest.mark.parametrize(
    ("call", "expected_usd"),
    [
        (make_call_with_tokens(0, 0, 100_000, cache_write_1h_tokens=70_000), 0.5325),
        (make_call_with_tokens(10_000, 240_000, 0), 0.204),
        (make_call_with_tokens(200_000, 0, 0), 0.6),
        (make_call_with_tokens(0, 0, 0), 0),
        (make_call_with_tokens(1000, 8000, None), 0.0054),
        (make_call(price_variant="processing=batch"), 0.004575),
        (make_call(price_variant="inference_geo=us"), 0.010065),
        (
            make_call_with_tokens(
                0, 0, 1000, cache_write_12h_tokens=1000, provider="openai", model="gpt-5.6"
            ),
            0.0125,
        ),
        (make_call_with_tokens(0, 0, 1000, provider="openai", model="gpt-4o"), 0.0025),
    ],
)
def test_python_and_sql_compute_expected_cost(analysis_context, call, expected_usd):
    assert store_and_sum_calls(analysis_context, [call]).input_cost_usd == expected_usd
    assert analysis_context.prices.get_rates(call).compute_input_cost_usd(call) == pytest.approx(
        expected_usd
    )


@settings(max_examples=150)
@given(
    st.sampled_from(
        [
            ("anthropic", "anthropic", "claude-sonnet-4-5"),
            ("openai", "openai", "gpt-5.6"),
            ("gemini", "google", "gemini-2.5-pro"),
            ("deepseek", "deepseek", "deepseek-chat"),
            ("bedrock", "aws", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ]
    ),
    st.tuples(*[st.integers(0, 150_000)] * 3),
    st.integers(0, 500 * 24 * 60),
    st.sampled_from([{}, {"service_tier": "fast"}, {"speed": "fast"}]),
)
def test_input_cost_matches_genai_prices_at_any_time(names, token_counts, minutes_ago, context):
    provider, catalogue_id, model = names
    start_us = NOON_US - minutes_ago * MINUTE_US
    variant = ",".join(f"{name}={value}" for name, value in context.items()) or None
    call = make_call_with_tokens(
        *token_counts, provider=provider, model=model, start_us=start_us, price_variant=variant
    )
    expected = calc_price(
        Usage(
            input_tokens=sum(token_counts),
            cache_read_tokens=token_counts[1],
            cache_write_tokens=token_counts[2],
        ),
        model,
        provider_id=catalogue_id,
        genai_request_timestamp=datetime.fromtimestamp(start_us / 1e6, UTC),
        price_context=context,
    )
    cost_usd = PriceResolver().get_rates(call).compute_input_cost_usd(call)
    assert cost_usd == pytest.approx(float(expected.input_price))


@pytest.mark.parametrize(
    ("provider", "model", "usd_per_mtok"),
    [
        ("bedrock", "global.anthropic.claude-sonnet-4-5-20250929-v1:0", 3),
        ("bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", 3.3),
        ("vertex", "claude-sonnet-4-5@20250929", 3),
        ("vertex", "publishers/google/models/gemini-2.5-pro", 0.75),
        ("gemini", "models/gemini-2.5-pro", 0.75),
        ("openrouter", "anthropic/claude-sonnet-4.5", 3),
        ("openai", "claude-sonnet-4-5", 3),
        ("unknown", "anthropic/claude-sonnet-4-5", 3),
        ("vllm", "deepseek-chat", None),
        ("azure", "my-deployment", None),
    ],
)
def test_list_price_is_found_for_each_provider_model_name(provider, model, usd_per_mtok):
    assert get_input_usd_per_mtok(make_call(provider=provider, model=model)) == usd_per_mtok


def test_custom_prices_and_aliases_apply_to_stored_calls(store):
    calls = [
        make_call(provider="vllm", model="own"),
        make_call(provider="azure", model="Prod-Chat"),
    ]
    before = store_and_sum_calls(AnalysisContext(store), calls)
    assert (before.unpriced_call_count, before.saved_usd, before.hit_ratio) == (2, None, 0.8)
    resolver = PriceResolver(
        [CustomPrice(model="own", input=3, read=0.3, write=3.75)],
        {"prod-chat": "claude-sonnet-4-5"},
    )
    after = store_and_sum_calls(AnalysisContext(store, resolver), [])
    assert (after.unpriced_call_count, after.saved_usd) == (0, 2 * 0.02085)


def test_most_specific_applicable_custom_price_takes_precedence():
    resolver = PriceResolver(
        [
            CustomPrice(model="claude-sonnet-4-5", input=2, since=date(2026, 12, 7)),
            CustomPrice(model="claude-*", input=2.5, since=date(2026, 12, 1)),
            CustomPrice(model="claude-*", input=7, above_input_tokens=50_000),
            CustomPrice(model="claude-*", input=1, variant="processing=batch"),
        ]
    )
    calls = [make_call(start_us=NOON_US - days * DAY_US) for days in (30, 1, 0)]
    calls += [make_call(uncached_tokens=60_000), make_call(price_variant="processing=batch")]
    assert [get_input_usd_per_mtok(call, resolver) for call in calls] == [3, 2.5, 2, 7, 1]


@pytest.mark.parametrize(
    ("usd", "expected"), [(0.1 + 0.2, "0.3"), (-1e-15, "0.0"), (-0.25, "-0.25"), (None, "None")]
)
def test_round_usd_removes_float_error_and_negative_zero(usd, expected):
    assert repr(round_usd(usd)) == expected
