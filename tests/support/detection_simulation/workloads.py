"""Random workloads: the requests of a simulated feature, independent of its cache and version."""

import math
from dataclasses import dataclass
from random import Random

HOUR_S = 3600
SIMULATION_DURATION_S = 30 * HOUR_S
WORKLOAD_KINDS = ("one-shot", "chat", "agent", "document")


@dataclass(slots=True)
class SimulatedRequest:
    time_s: float
    duration_s: float
    conversation_id: int
    turn_index: int
    tenant_index: int
    history_tokens: int  # Cacheable tokens after the static prefix.
    tail_tokens: int  # Final tokens that no later request repeats.
    output_tokens: int
    # Uniform random numbers, stored so that the counterfactual has the same routing and misses.
    conversation_draw: float
    call_draw: float
    provider_draw: float


@dataclass
class SimulatedWorkload:
    kind: str
    calls_per_hour: float
    static_tokens: int
    mean_turn_count: float
    turn_interval_s: float
    turn_tokens: float
    turn_tokens_sigma: float
    document_tokens: float
    tenant_count: int
    night_traffic_fraction: float
    peak_time_s: float
    max_burst_size: int

    @classmethod
    def from_random(cls, rng: Random, kind: str) -> SimulatedWorkload:
        def sample_log_uniform(minimum, maximum):
            return math.exp(rng.uniform(math.log(minimum), math.log(maximum)))

        def sample_ranges(*ranges):
            return [sample_log_uniform(*bounds) for bounds in ranges]

        static_tokens, mean_turn_count, turn_interval_s, turn_tokens = {
            "one-shot": (sample_log_uniform(1500, 20000), 1, 1, sample_log_uniform(80, 1500)),
            "chat": sample_ranges((1200, 8000), (3, 12), (20, 120), (150, 900)),
            "agent": sample_ranges((3000, 20000), (10, 50), (3, 20), (400, 2500)),
            "document": sample_ranges((200, 2500), (3, 8), (20, 90), (50, 300)),
        }[kind]
        return cls(
            kind,
            calls_per_hour=sample_log_uniform(15, 500),
            static_tokens=int(static_tokens),
            mean_turn_count=mean_turn_count,
            turn_interval_s=turn_interval_s,
            turn_tokens=turn_tokens,
            turn_tokens_sigma=rng.uniform(0.3, 1.0),
            document_tokens=sample_log_uniform(5000, 50000) if kind == "document" else 0,
            tenant_count=rng.choice([1, 1, 1, 1, 1, 3, 12]),
            night_traffic_fraction=rng.choice([1, 0.5, 0.2]),
            peak_time_s=rng.uniform(0, 24 * HOUR_S),
            max_burst_size=rng.choice([1, 1, 1, 1, 5]),
        )

    def sample_start_times_s(self, rng: Random) -> list[float]:
        """Sample conversation start times: Poisson bursts whose rate follows a daily cosine."""
        night_fraction = self.night_traffic_fraction
        mean_rate_fraction = (1 + night_fraction) / 2
        mean_burst_size = (1 + self.max_burst_size) / 2
        conversations_per_s = self.calls_per_hour / HOUR_S / self.mean_turn_count
        peak_bursts_per_s = conversations_per_s / mean_rate_fraction / mean_burst_size
        start_times_s, time_s = [], 0.0
        while (time_s := time_s + rng.expovariate(peak_bursts_per_s)) < SIMULATION_DURATION_S:
            daily_level = (1 + math.cos((time_s - self.peak_time_s) / (24 * HOUR_S) * math.tau)) / 2
            if rng.random() < night_fraction + (1 - night_fraction) * daily_level:
                burst_duration_s = rng.choice([0.5, 30])
                burst_size = rng.randint(1, self.max_burst_size)
                start_times_s += [
                    time_s + rng.uniform(0, burst_duration_s) for _ in range(burst_size)
                ]
        return start_times_s

    def generate_conversation(
        self, rng: Random, time_s: float, mean_turn_count: float
    ) -> list[SimulatedRequest]:
        """Return the requests of one conversation that starts at `time_s`."""
        conversation_id, conversation_draw = rng.getrandbits(48), rng.random()
        tenant_weights = [1 / rank for rank in range(1, self.tenant_count + 1)]
        (tenant_index,) = rng.choices(range(self.tenant_count), tenant_weights)
        turn_count = 1
        if mean_turn_count > 1:
            turn_count += min(round(rng.expovariate(1 / (mean_turn_count - 1))), 120)
        history_tokens = int(self.document_tokens * rng.lognormvariate(0, 0.5))
        is_history_resent = self.kind in ("chat", "agent") or (
            self.kind == "document" and conversation_id % 2 == 1
        )
        requests, output_tokens = [], 0
        for turn_index in range(turn_count):
            new_tokens = 1 + int(self.turn_tokens * rng.lognormvariate(0, self.turn_tokens_sigma))
            if is_history_resent:
                history_tokens += new_tokens + output_tokens
            output_tokens = rng.randint(30, 400)
            duration_s = 0.5 + output_tokens / 60
            requests.append(
                SimulatedRequest(
                    time_s=time_s,
                    duration_s=duration_s,
                    conversation_id=conversation_id,
                    turn_index=turn_index,
                    tenant_index=tenant_index,
                    history_tokens=history_tokens,
                    tail_tokens=3 if is_history_resent else new_tokens,
                    output_tokens=output_tokens,
                    conversation_draw=conversation_draw,
                    call_draw=rng.random(),
                    provider_draw=rng.random(),
                )
            )
            time_s += duration_s + self.turn_interval_s * rng.lognormvariate(-0.3, 0.9)
            if history_tokens > 170_000 or time_s > SIMULATION_DURATION_S:
                break
        return requests
