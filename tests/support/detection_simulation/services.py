"""Generates the calls of a simulated service, and its counterfactual without the regression."""

from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

import numpy as np

from cachewatch.call import SECOND_US, Call
from tests.support.detection_simulation.cache import SimulatedTokenCache
from tests.support.detection_simulation.scenarios import (
    BENIGN_SCENARIOS,
    REGRESSION_SCENARIOS,
    make_scenario_plan,
)
from tests.support.detection_simulation.workloads import HOUR_S, SIMULATION_DURATION_S

EPOCH_US = 1_796_601_600 * SECOND_US  # 2026-12-07T00:00:00Z
MIN_REGRESSION_DROP = 0.25
SCENARIOS = (*REGRESSION_SCENARIOS, *BENIGN_SCENARIOS)
# Each pair is the default model, then the one for `SimulatedBuild.is_other_model`.
_MODELS_BY_PROVIDER = {
    "anthropic": ("claude-sonnet-4-5", "claude-sonnet-4-6"),
    "openai": ("gpt-4.1", "gpt-5"),
}


@dataclass
class SimulatedService:
    scenario_name: str
    description: str
    calls: list[Call]  # Sorted by end time.
    affected_calls: list[Call]
    counterfactual_calls: list[Call]  # `affected_calls`, simulated without the regression.
    has_hashes_or_conversations: bool

    @cached_property
    def affected_end_times_us(self) -> np.ndarray:
        return np.sort([call.end_us for call in self.affected_calls])

    @cached_property
    def hit_ratio_drop(self) -> float:
        expected_ratio = _compute_hit_ratio(self.counterfactual_calls)
        return expected_ratio - _compute_hit_ratio(self.affected_calls)


def _compute_hit_ratio(calls) -> float:
    input_tokens = sum(call.input_tokens for call in calls)
    return sum(call.cache_read_tokens for call in calls) / max(input_tokens, 1)


def simulate_service(seed: int, scenario=None) -> SimulatedService:
    """Simulate `scenario` on a random workload. By default, `seed` also selects the scenario."""
    scenario = scenario or SCENARIOS[seed % len(SCENARIOS)]
    rng = Random(seed)
    plan = make_scenario_plan(scenario, rng)
    workload = plan.workload
    provider = "anthropic" if plan.is_explicit_caching else "openai"
    has_hashes, has_conversations = rng.choice(
        [(False, False), (False, False), (True, True), (True, False), (False, True)]
    )
    has_static_breakpoint = rng.random() < 0.8
    requests = [
        *workload.generate_conversation(rng, start_s, mean_turn_count)
        for start_s, mean_turn_count in plan.conversation_starts
    ]
    requests = sorted(requests + plan.extra_requests, key=lambda request: request.time_s)
    tenant_scales = [1] + [rng.uniform(1, 2) for _ in range(workload.tenant_count)]

    def simulate_call(cache, index, request, build):
        tenant_scale = tenant_scales[request.tenant_index]
        static_tokens = int(workload.static_tokens * build.prefix_scale * tenant_scale)
        uncached_tokens, read_tokens, write_tokens = cache.serve_request(
            request, build, static_tokens
        )
        is_hash_unique = build.stable_fraction is not None and not build.has_hidden_variation
        prompt_hash = f"{build.prompt_id}/{request.tenant_index}/{index if is_hash_unique else 0}"
        has_1h_writes = plan.is_explicit_caching and build.ttl_s == HOUR_S
        return Call(
            id=f"{seed}-{index}",
            start_us=EPOCH_US + int(request.time_s * SECOND_US),
            service=f"service-{seed}",
            feature="main",
            version=build.version if plan.has_version_labels else None,
            conversation=str(request.conversation_id) if has_conversations else None,
            provider=provider,
            model=_MODELS_BY_PROVIDER[provider][build.is_other_model],
            duration_ms=request.duration_s * 1000,
            uncached_tokens=uncached_tokens,
            cache_read_tokens=read_tokens,
            cache_write_tokens=write_tokens if plan.is_explicit_caching else None,
            cache_write_1h_tokens=write_tokens if has_1h_writes else None,
            output_tokens=request.output_tokens,
            prompt_hash=prompt_hash if has_hashes else None,
        )

    actual_cache, counterfactual_cache = (
        SimulatedTokenCache(
            is_explicit_caching=plan.is_explicit_caching,
            has_static_breakpoint=has_static_breakpoint,
        )
        for _ in range(2)
    )
    calls, affected_calls, counterfactual_calls = [], [], []
    for index, request in enumerate(requests):
        build = plan.select_build(request) if plan.select_build else plan.build
        calls.append(simulate_call(actual_cache, index, request, build))
        if plan.is_affected:
            healthy_build = replace(
                plan.build, prompt_id=build.prompt_id, prefix_scale=build.prefix_scale
            )
            counterfactual_call = simulate_call(counterfactual_cache, index, request, healthy_build)
            if plan.is_affected(request):
                affected_calls.append(calls[-1])
                counterfactual_calls.append(counterfactual_call)
    if plan.other_feature_kind:
        calls += _generate_other_feature_calls(seed, plan, rng)
    calls.sort(key=lambda call: call.end_us)
    description = (
        f"{workload.kind}, {workload.calls_per_hour:.0f}/h, {workload.tenant_count} tenants, "
        f"{'explicit' if plan.is_explicit_caching else 'automatic'} caching, "
        f"miss fraction {plan.build.miss_fraction:.2f}, "
        f"hashes {has_hashes}, conversations {has_conversations}"
    )
    return SimulatedService(
        scenario.__name__,
        description,
        calls,
        affected_calls,
        counterfactual_calls,
        has_hashes_or_conversations=has_hashes or has_conversations,
    )


def _generate_other_feature_calls(seed, plan, rng):
    """Yield 300 calls per hour: from the start if healthy, else from `plan.change_time_s`."""
    is_healthy = plan.other_feature_kind == "healthy"
    time_s = 0.0 if is_healthy else plan.change_time_s
    while (time_s := time_s + rng.expovariate(300 / HOUR_S)) < SIMULATION_DURATION_S:
        yield Call(
            id=f"{seed}-other-{time_s}",
            start_us=EPOCH_US + int(time_s * SECOND_US),
            service=f"service-{seed}",
            feature="other",
            version="v2" if time_s >= plan.change_time_s else "v1",
            provider="openai",
            model="gpt-4.1",
            duration_ms=2000,
            uncached_tokens=rng.randint(200, 600 if is_healthy else 9000),
            cache_read_tokens=12800 if is_healthy else 0,
            prompt_hash="other",
        )
