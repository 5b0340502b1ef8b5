"""Scenarios: functions that add one regression or one benign event to a `ScenarioPlan`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random

from tests.support.detection_simulation.cache import SimulatedBuild
from tests.support.detection_simulation.workloads import (
    HOUR_S,
    SIMULATION_DURATION_S,
    WORKLOAD_KINDS,
    SimulatedRequest,
    SimulatedWorkload,
)

MIDNIGHT_S = 24 * HOUR_S
_CANARY_FRACTION = 0.1

type RequestPredicate = Callable[[SimulatedRequest], bool]


@dataclass
class ScenarioPlan:
    rng: Random
    workload: SimulatedWorkload
    is_explicit_caching: bool
    build: SimulatedBuild
    change_time_s: float
    has_version_labels: bool = True
    # The start time and mean turn count of each conversation.
    conversation_starts: list[tuple[float, float]] = field(default_factory=list)
    extra_requests: list[SimulatedRequest] = field(default_factory=list)
    select_build: Callable[[SimulatedRequest], SimulatedBuild] | None = None
    is_affected: RequestPredicate | None = None  # Set only by regression scenarios.
    other_feature_kind: str | None = None  # Adds a second feature: "healthy" or "uncacheable".

    def schedule_change(
        self, new_build: SimulatedBuild, is_routed: RequestPredicate = lambda _: True
    ) -> RequestPredicate:
        """From `change_time_s`, serve the requests that satisfy `is_routed` with `new_build`.

        Return a predicate that is true for those requests.
        """

        def is_changed(request):
            return request.time_s >= self.change_time_s and is_routed(request)

        self.select_build = lambda request: new_build if is_changed(request) else self.build
        return is_changed

    def inject_regression(self, version="v2", **build_fields):
        regressed_build = replace(self.build, version=version, **build_fields)
        self.is_affected = self.schedule_change(regressed_build)

    def choose_routing_key(self) -> Callable[[SimulatedRequest], float]:
        """Return a getter of a uniform routing key: at random, per conversation or per call."""
        if self.rng.random() < 0.5:
            return lambda request: request.conversation_draw
        return lambda request: request.call_draw

    def make_edited_build(self, version_number=2) -> SimulatedBuild:
        """Return a build with a new prompt. The edit never shortens it to under 1,200 tokens."""
        scale = self.rng.choice([1, 1.03, self.rng.uniform(0.6, 1.4)])
        scale = max(scale, min(1, 1200 / self.workload.static_tokens))
        return replace(
            self.build,
            version=f"v{version_number}",
            prompt_id=f"p{version_number}",
            prefix_scale=scale,
        )

    def add_conversation_burst(self, start_s, duration_s, conversation_count, mean_turn_count):
        self.conversation_starts += [
            (start_s + self.rng.uniform(0, duration_s), mean_turn_count)
            for _ in range(conversation_count)
        ]


def _make_canary_predicate(plan) -> RequestPredicate:
    get_routing_key = plan.choose_routing_key()
    return lambda request: get_routing_key(request) < _CANARY_FRACTION


def inject_full_regression(plan):
    plan.inject_regression(stable_fraction=0)


def inject_partial_regression(plan):
    if plan.workload.kind == "one-shot" or plan.rng.random() < 0.4:
        plan.inject_regression(stable_fraction=plan.rng.uniform(0.3, 0.65))
    else:
        plan.inject_regression(is_history_rewritten=True)


def inject_code_path_regression(plan):
    """Deploy v2 for all requests, with a regression in only a fraction of them."""
    affected_fraction, get_routing_key = plan.rng.uniform(0.3, 0.7), plan.choose_routing_key()
    healthy_build = replace(plan.build, version="v2")
    plan.is_affected = plan.schedule_change(
        replace(healthy_build, stable_fraction=0),
        lambda request: get_routing_key(request) < affected_fraction,
    )
    select_scheduled_build = plan.select_build
    plan.select_build = lambda request: (
        healthy_build
        if request.time_s >= plan.change_time_s and not plan.is_affected(request)
        else select_scheduled_build(request)
    )


def inject_canary_regression(plan):
    regressed_build = replace(plan.build, version="v2", stable_fraction=0)
    plan.is_affected = plan.schedule_change(regressed_build, _make_canary_predicate(plan))


def inject_minor_feature_regression(plan):
    """Regress a low-traffic feature of a service that also has a busy, healthy one."""
    plan.other_feature_kind = "healthy"
    inject_full_regression(plan)


def inject_low_traffic_regression(plan):
    """Regress a feature whose rate `make_scenario_plan` has set to 20 calls per hour."""
    inject_full_regression(plan)


def remove_breakpoints(plan):
    plan.is_explicit_caching = True
    plan.inject_regression(has_breakpoints=False)


def inject_regression_without_deploy(plan):
    plan.inject_regression(
        version="v1", stable_fraction=0, has_hidden_variation=plan.rng.random() < 0.5
    )


def inject_regression_without_version_label(plan):
    plan.has_version_labels = False
    inject_full_regression(plan)


def inject_regression_after_short_history(plan):
    plan.change_time_s = plan.rng.uniform(30, 80) / plan.workload.calls_per_hour * HOUR_S
    plan.change_time_s += min(start_s for start_s, _ in plan.conversation_starts)
    inject_full_regression(plan)


def inject_rolling_regression(plan):
    rollout_s = plan.rng.uniform(300, HOUR_S)
    plan.is_affected = plan.schedule_change(
        replace(plan.build, version="v2", stable_fraction=0),
        lambda request: request.call_draw < (request.time_s - plan.change_time_s) / rollout_s,
    )


def inject_regression_during_deploys(plan):
    add_frequent_deploys(plan)
    select_deployed_build = plan.select_build
    plan.is_affected = lambda request: request.time_s >= plan.change_time_s
    plan.select_build = lambda request: (
        replace(select_deployed_build(request), stable_fraction=0)
        if plan.is_affected(request)
        else select_deployed_build(request)
    )


def raise_min_cacheable_tokens(plan):
    plan.inject_regression(is_other_model=True, min_cacheable_tokens=1_000_000)


def keep_steady_state(plan):
    pass


def edit_prompt(plan):
    plan.has_version_labels = plan.rng.random() < 0.7
    plan.schedule_change(plan.make_edited_build())


def switch_model(plan):
    plan.schedule_change(
        replace(plan.build, version=plan.rng.choice(["v1", "v2"]), is_other_model=True)
    )


def add_rolling_deploy(plan):
    rollout_s, get_routing_key = plan.rng.uniform(300, HOUR_S), plan.choose_routing_key()
    plan.schedule_change(
        plan.make_edited_build(),
        lambda request: (
            get_routing_key(request) < (request.time_s - plan.change_time_s) / rollout_s
        ),
    )


def add_frequent_deploys(plan):
    interval_s = plan.rng.uniform(0.4, 2) * HOUR_S
    builds = [plan.build]
    for version_number in range(2, int(SIMULATION_DURATION_S / interval_s) + 4):
        edited_build = replace(
            plan.make_edited_build(version_number), prefix_scale=plan.rng.uniform(1, 1.1)
        )
        unedited_build = replace(builds[-1], version=edited_build.version)
        builds.append(plan.rng.choice([edited_build, unedited_build]))
    plan.select_build = lambda request: builds[int(request.time_s / interval_s)]


def add_benign_canary(plan):
    plan.schedule_change(plan.make_edited_build(), _make_canary_predicate(plan))


def reduce_night_traffic(plan):
    remaining_fraction = plan.rng.uniform(0.03, 0.2)
    plan.conversation_starts = [
        (start_s, mean_turn_count)
        for start_s, mean_turn_count in plan.conversation_starts
        if not 0 < start_s - plan.change_time_s < 8 * HOUR_S
        or plan.rng.random() < remaining_fraction
    ]


def add_uncacheable_feature(plan):
    plan.other_feature_kind = "uncacheable"
    plan.schedule_change(replace(plan.build, version="v2"))


def add_large_prompts(plan):
    time_s = plan.change_time_s
    for conversation_id in range(plan.rng.randint(3, 12)):
        time_s += plan.rng.choice([5, 30, 2000])
        plan.extra_requests.append(
            SimulatedRequest(
                time_s=time_s,
                duration_s=4,
                conversation_id=conversation_id,
                turn_index=0,
                tenant_index=0,
                history_tokens=0,
                tail_tokens=plan.rng.randint(60_000, 180_000),
                output_tokens=200,
                conversation_draw=0.5,
                call_draw=0.5,
                provider_draw=plan.rng.random(),
            )
        )


def add_traffic_spike(plan):
    duration_s, workload = plan.rng.choice([60, 600, HOUR_S]), plan.workload
    baseline_count = workload.calls_per_hour / workload.mean_turn_count * duration_s / HOUR_S
    conversation_count = min(int(20 + baseline_count * plan.rng.uniform(3, 10)), 600)
    mean_turn_count = plan.rng.choice([1, 2, min(workload.mean_turn_count, 8)])
    plan.add_conversation_burst(plan.change_time_s, duration_s, conversation_count, mean_turn_count)
    if workload.kind == "one-shot":
        plan.conversation_starts = [(start_s, 1) for start_s, _ in plan.conversation_starts]


def add_date_rollover(plan):
    plan.change_time_s = MIDNIGHT_S
    if plan.workload.kind != "one-shot":
        plan.add_conversation_burst(
            MIDNIGHT_S - 240, duration_s=200, conversation_count=40, mean_turn_count=12
        )
    plan.schedule_change(replace(plan.build, prompt_id="tomorrow"))


def add_constant_random_misses(plan):
    plan.build = replace(plan.build, miss_fraction=0.2)
    edit_prompt(plan)


def start_random_misses(plan):
    plan.build = replace(plan.build, miss_fraction=0)
    plan.schedule_change(replace(plan.build, miss_fraction=plan.rng.uniform(0.1, 0.2)))


def shorten_conversations(plan):
    plan.conversation_starts = [
        (start_s, min(mean_turn_count, 2) if start_s > plan.change_time_s else mean_turn_count)
        for start_s, mean_turn_count in plan.conversation_starts
    ]


REGRESSION_SCENARIOS = (
    inject_full_regression,
    inject_partial_regression,
    inject_code_path_regression,
    inject_canary_regression,
    inject_minor_feature_regression,
    inject_low_traffic_regression,
    remove_breakpoints,
    inject_regression_without_deploy,
    inject_regression_without_version_label,
    inject_regression_after_short_history,
    inject_rolling_regression,
    inject_regression_during_deploys,
    raise_min_cacheable_tokens,
)
BENIGN_SCENARIOS = (
    keep_steady_state,
    edit_prompt,
    switch_model,
    add_rolling_deploy,
    add_frequent_deploys,
    add_benign_canary,
    reduce_night_traffic,
    add_uncacheable_feature,
    add_large_prompts,
    add_traffic_spike,
    add_date_rollover,
    add_constant_random_misses,
    start_random_misses,
    shorten_conversations,
)


def make_scenario_plan(scenario, rng: Random) -> ScenarioPlan:
    """Create a plan with a random workload and cache configuration, and apply `scenario` to it."""
    workload = SimulatedWorkload.from_random(rng, rng.choice(WORKLOAD_KINDS))
    if scenario in (inject_low_traffic_regression, inject_minor_feature_regression):
        workload.calls_per_hour = 20
    is_explicit_caching = rng.random() < 0.5
    build = SimulatedBuild(
        ttl_s=rng.choice([300, 300, 300, 3600] if is_explicit_caching else [300, 450, 600]),
        miss_fraction=0 if is_explicit_caching else rng.choice([0, 0.03, 0.1, 0.2]),
    )
    change_time_s = rng.uniform(8, 20) * HOUR_S
    plan = ScenarioPlan(rng, workload, is_explicit_caching, build, change_time_s)
    plan.conversation_starts = [
        (start_s, workload.mean_turn_count)
        for start_s in workload.sample_start_times_s(rng) or [0.0]
    ]
    scenario(plan)
    return plan
