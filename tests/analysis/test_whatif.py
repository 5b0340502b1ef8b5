"""Each prediction is compared with the cost that `SimulatedProvider` gives that scenario."""

import random
from datetime import UTC, datetime

import pytest

from cachewatch.call import MINUTE_US, SECOND_US, Call
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.usage import fill_usage
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.totals import query_usage_report
from cachewatch_analysis.whatif import compare_scenarios
from cachewatch_app.demo.simulated_provider import SimulatedProvider
from tests.support.calls import NOON_US, make_call

SYSTEM_PROMPT = "rule" * 9000


def make_anthropic_builder(ttl, system=SYSTEM_PROMPT, model="claude-sonnet-4-5"):
    def build_request(history, start_us):
        cache_breakpoint = {"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {}
        text = system.format(now=datetime.fromtimestamp(start_us // SECOND_US, UTC))
        body = {"model": model, "system": [{"type": "text", "text": text, **cache_breakpoint}]}
        is_conversation = history[0]["content"].startswith("chat")
        return body | {"messages": history} | (cache_breakpoint if is_conversation else {})

    return build_request


def make_openai_builder(ttl, model="gpt-5.6"):
    def build_request(history, start_us):
        part = {
            "type": "input_text",
            "text": SYSTEM_PROMPT,
            "prompt_cache_breakpoint": {"mode": "explicit"},
        }
        items = [{"role": "developer", "content": [part]}, *history]
        return {"model": model, "input": items, "prompt_cache_options": {"ttl": ttl}}

    return build_request


def make_single_turns(call_count, interval_us):
    return [
        (NOON_US + index * interval_us, None, [{"role": "user", "content": f"q{index:03}"}])
        for index in range(call_count)
    ]


def make_conversations(mean_interval_us):
    rng, turns = random.Random(1), []
    for conversation_index in range(25):
        start_us, history = NOON_US + rng.randrange(150 * mean_interval_us), []
        for turn in range(rng.randint(1, 8)):
            for role in ("assistant", "user") if history else ("user",):
                text = f"chat {conversation_index:02} {turn}: " + "word" * rng.randint(50, 900)
                history = [*history, {"role": role, "content": text}]
            turns.append((start_us, f"c{conversation_index}", history))
            start_us += 5 * SECOND_US + round(rng.expovariate(1 / mean_interval_us))
    return sorted(turns, key=lambda turn: turn[0])


def simulate_traffic(
    analysis_context, turns, build_request, feature="reply", prompt_data="fingerprint", **options
):
    """Store `turns` as calls with simulated usage, and return their input cost in US dollars."""
    provider, batch = SimulatedProvider(**options), []
    for index, (start_us, conversation, history) in enumerate(turns):
        request = build_request(history, start_us)
        call = Call(f"{feature}{index}", start_us, feature=feature, model=request["model"])
        call.provider = "anthropic" if "claude" in call.model else "openai"
        call.ttft_ms = 500
        fill_usage(call, provider.simulate_usage(request, start_us))
        if prompt_data:
            call.conversation = conversation
            fill_fingerprint(call, request)
        if prompt_data == "hash":
            call.fingerprint = None
        batch.append(call)
    analysis_context.store.add_calls(batch)
    return query_usage_report(
        analysis_context, CallFilter().with_labels(feature=(feature,))
    ).total.input_cost_usd


def compare_reply_scenarios(analysis_context, **options):
    (result,) = compare_scenarios(
        analysis_context, CallFilter().with_labels(feature=("reply",)), **options
    )
    return result, {scenario.name: scenario for scenario in result.scenarios}


@pytest.mark.parametrize("prompt_data", ["fingerprint", "hash"])
def test_twelve_minute_interval_recommends_1h_ttl(analysis_context, prompt_data):
    simulate_traffic(
        analysis_context,
        make_single_turns(20, 12 * MINUTE_US),
        make_anthropic_builder("5m"),
        prompt_data=prompt_data,
    )
    result, scenarios = compare_reply_scenarios(analysis_context)
    questions_usd = 20 * 3e-6
    assert scenarios["no_cache"].input_cost_usd == pytest.approx(20 * 9000 * 3e-6 + questions_usd)
    assert scenarios["5m"].input_cost_usd == pytest.approx(20 * 9000 * 3.75e-6 + questions_usd)
    assert scenarios["1h"].input_cost_usd == pytest.approx(
        9000 * (6e-6 + 19 * 0.3e-6) + questions_usd
    )
    assert (
        result.recommended_scenario_name,
        scenarios["5m"].reuse_fraction,
        scenarios["1h"].reuse_fraction,
    ) == ("1h", 0, 0.95)
    assert scenarios["5m"].break_even_reads_per_write == pytest.approx(0.25 / 0.9)
    assert scenarios["1h"].break_even_reuse_fraction == pytest.approx(1 / 1.9)


@pytest.mark.parametrize("prompt_data", ["fingerprint", "hash"])
@pytest.mark.parametrize(
    ("make_builder", "current_ttl", "other_ttl", "interval_minutes"),
    [
        (make_anthropic_builder, "5m", "1h", 6),
        (make_anthropic_builder, "1h", "5m", 6),
        (make_openai_builder, "30m", "12h", 40),
        (make_openai_builder, "12h", "30m", 40),
    ],
)
@pytest.mark.duckdb_only
def test_predicted_conversation_cost_matches_simulated_cost_of_other_ttl(
    analysis_context, prompt_data, make_builder, current_ttl, other_ttl, interval_minutes
):
    turns = make_conversations(interval_minutes * MINUTE_US)
    observed_usd = simulate_traffic(
        analysis_context, turns, make_builder(current_ttl), prompt_data=prompt_data
    )
    expected_usd = simulate_traffic(
        analysis_context, turns, make_builder(other_ttl), feature="control"
    )
    result, scenarios = compare_reply_scenarios(analysis_context)
    assert expected_usd != pytest.approx(observed_usd, rel=0.1)
    assert scenarios["observed"].input_cost_usd == pytest.approx(observed_usd)
    assert scenarios[current_ttl].input_cost_usd == pytest.approx(observed_usd, rel=0.01)
    assert scenarios[other_ttl].input_cost_usd == pytest.approx(expected_usd, rel=0.03)
    assert result.fidelity.matching_call_fraction > 0.95


@pytest.mark.parametrize(
    ("current_ttl", "interval_minutes", "expected_name"),
    [("5m", 1, "observed"), ("1h", 1, "5m"), ("5m", 90, "no_cache")],
)
@pytest.mark.duckdb_only
def test_cheapest_scenario_is_recommended(
    analysis_context, current_ttl, interval_minutes, expected_name
):
    simulate_traffic(
        analysis_context,
        make_single_turns(20, interval_minutes * MINUTE_US),
        make_anthropic_builder(current_ttl),
    )
    assert compare_reply_scenarios(analysis_context)[0].recommended_scenario_name == expected_name


def test_prompts_without_breakpoints_are_replayed_with_one(analysis_context):
    turns = make_single_turns(500, 10 * SECOND_US)
    simulate_traffic(analysis_context, turns, make_anthropic_builder(None))
    expected_usd = simulate_traffic(
        analysis_context, turns, make_anthropic_builder("5m"), feature="control"
    )
    result, scenarios = compare_reply_scenarios(analysis_context)
    assert (
        scenarios["5m"].input_cost_usd
        == scenarios["fixed"].input_cost_usd
        == pytest.approx(expected_usd)
    )
    assert result.recommendation.startswith("Add cache breakpoints")
    assert round(scenarios["5m"].saving_usd) == 12


@pytest.mark.parametrize("interval_minutes", [1, 12])
@pytest.mark.duckdb_only
def test_fixed_timestamp_scenario_matches_cost_of_cheapest_ttl(analysis_context, interval_minutes):
    turns = make_single_turns(60, interval_minutes * MINUTE_US)
    simulate_traffic(
        analysis_context, turns, make_anthropic_builder("5m", "{now} " + SYSTEM_PROMPT)
    )
    costs_usd = [
        simulate_traffic(analysis_context, turns, make_anthropic_builder(ttl), feature=ttl)
        for ttl in ("5m", "1h")
    ]
    result, scenarios = compare_reply_scenarios(analysis_context)
    assert result.recommended_scenario_name == "fixed"
    assert scenarios["fixed"].input_cost_usd == pytest.approx(min(costs_usd), rel=0.03)


@pytest.mark.duckdb_only
def test_random_misses_lower_fidelity_and_persist_in_ttl_scenarios(analysis_context):
    simulate_traffic(
        analysis_context,
        make_single_turns(200, MINUTE_US),
        make_anthropic_builder("5m"),
        miss_rate=0.3,
    )
    result, scenarios = compare_reply_scenarios(analysis_context)
    assert result.fidelity.replayed_hit_ratio > 0.99 > 0.8 > result.fidelity.observed_hit_ratio
    assert scenarios["1h"].cache_read_tokens == scenarios["observed"].cache_read_tokens
    assert "far from the observed one" in result.notes[0]


def test_automatic_cache_replay_reads_start_of_edited_block(analysis_context):
    def build_request(history, start_us):
        return {"model": "gpt-4.1", "instructions": SYSTEM_PROMPT + str(start_us), "input": history}

    simulate_traffic(analysis_context, make_single_turns(20, MINUTE_US), build_request)
    fidelity = compare_reply_scenarios(analysis_context)[0].fidelity
    assert fidelity.replayed_hit_ratio == pytest.approx(fidelity.observed_hit_ratio, abs=0.1)
    assert fidelity.observed_hit_ratio > 0.9


def test_unpriced_model_has_hit_ratios_but_no_costs(analysis_context):
    simulate_traffic(
        analysis_context,
        make_single_turns(20, 12 * MINUTE_US),
        make_anthropic_builder("5m", model="claude-in-house"),
    )
    result, scenarios = compare_reply_scenarios(analysis_context)
    assert {(scenario.input_cost_usd, scenario.saving_usd) for scenario in scenarios.values()} == {
        (None, None)
    }
    assert (result.recommended_scenario_name, result.unpriced_call_count) == (None, 20)
    assert scenarios["1h"].hit_ratio == pytest.approx(0.95, abs=0.001)


def test_calls_without_fingerprint_hash_or_conversation_have_no_ttl_scenarios(analysis_context):
    analysis_context.store.add_calls(
        [
            make_call(),
            make_call(),
            make_call(cache_read_tokens=None, uncached_tokens=None, cache_write_tokens=None),
        ]
    )
    result, scenarios = compare_reply_scenarios(analysis_context)
    assert {name: scenario.input_cost_usd for name, scenario in scenarios.items()} == {
        "observed": 0.0183,
        "no_cache": 0.06,
    }
    assert (result.fidelity, result.unreported_call_count, result.basis) == (None, 1, "none")


def test_max_calls_replays_latest_calls_and_adds_note(analysis_context):
    simulate_traffic(
        analysis_context, make_single_turns(100, 4 * MINUTE_US), make_anthropic_builder("5m")
    )
    result, _ = compare_reply_scenarios(analysis_context, max_calls=30)
    assert (result.call_count, result.first_us) == (30, NOON_US + 70 * 4 * MINUTE_US)
    assert result.notes == ["Only the latest 30 of 100 calls were replayed."]


@pytest.mark.parametrize(("interval_minutes", "expected_name"), [(15, "24h"), (120, "observed")])
@pytest.mark.duckdb_only
def test_openai_24h_retention_is_replayed_as_30_minutes(
    analysis_context, interval_minutes, expected_name
):
    def build_request(history, start_us):
        body = {"model": "gpt-4.1", "instructions": SYSTEM_PROMPT, "input": history}
        return body | {"prompt_cache_retention": "in_memory"}

    simulate_traffic(
        analysis_context, make_single_turns(20, interval_minutes * MINUTE_US), build_request
    )
    assert compare_reply_scenarios(analysis_context)[0].recommended_scenario_name == expected_name


def test_fixed_scenario_makes_all_varying_tools_constant(analysis_context):
    def build_request(history, start_us):
        names = random.Random(start_us).sample(range(40), 2 + start_us // MINUTE_US % 5)
        return make_anthropic_builder("5m")(history, start_us) | {
            "tools": [{"name": f"t{index}"} for index in names]
        }

    simulate_traffic(analysis_context, make_single_turns(20, MINUTE_US), build_request)
    assert compare_reply_scenarios(analysis_context)[1]["fixed"].hit_ratio == pytest.approx(
        0.95, abs=0.01
    )
