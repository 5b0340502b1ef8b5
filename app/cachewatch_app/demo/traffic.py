"""One week of demo calls, built from request bodies and the simulated provider's usage."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from itertools import count
from operator import attrgetter
from typing import Final, NamedTuple

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, SECOND_US, Call, CallFlag, SourceLayer
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.usage import fill_usage
from cachewatch_app.demo.prompts import DemoRequestBuilder, generate_filler_text
from cachewatch_app.demo.request_rendering import JsonObject
from cachewatch_app.demo.scenario import (
    DEPLOYS_BY_SERVICE,
    FEATURES,
    WEEK_HOURS,
    DemoDeploy,
    DemoFeature,
)
from cachewatch_app.demo.simulated_provider import SimulatedProvider

PEAK_HOUR_UTC: Final = 15
DAILY_AMPLITUDE: Final = 0.55  # The rate varies by this fraction above and below its daily mean.
BASE_TTFT_MS: Final = 380
PREFILL_MS_PER_TOKEN: Final = 0.045
OUTPUT_MS_PER_TOKEN: Final = 14


class _DemoTurn(NamedTuple):
    start_us: int
    conversation: str | None
    history: list[JsonObject]


def simulate_calls(until_us: int) -> Iterable[Call]:
    """Return the calls of the week before `until_us`, deterministically and in start order."""
    call_streams = (_simulate_feature_calls(feature, until_us) for feature in FEATURES)
    return heapq.merge(*call_streams, key=attrgetter("start_us"))


def _simulate_feature_calls(feature: DemoFeature, until_us: int) -> Iterator[Call]:
    rng = random.Random(feature.name)
    request_builder = DemoRequestBuilder(feature, rng)
    provider = SimulatedProvider(miss_rate=feature.miss_rate)
    turns = sorted(_generate_turns(feature, until_us, rng), key=attrgetter("start_us"))
    for index, turn in enumerate(turns):
        deploy = _get_active_deploy(feature, (until_us - turn.start_us) / HOUR_US)
        request = request_builder.build_request(deploy, turn.start_us, turn.history)
        call = Call(
            id=f"{feature.name}-{index}",
            start_us=turn.start_us,
            service=feature.service,
            feature=feature.name,
            version=deploy.version,
            environment="demo",
            conversation=turn.conversation,
            provider=feature.provider,
            model=feature.model,
            source="demo",
            distance=SourceLayer.WIRE.value,
        )
        output_tokens = rng.randint(60, 420)
        usage = provider.simulate_usage(request, turn.start_us, output_tokens=output_tokens)
        if rng.random() < feature.unreported_rate:
            call.flags = CallFlag.STREAM_WITHOUT_USAGE
        else:
            fill_usage(call, usage)
        fill_fingerprint(call, request)
        prefill_tokens = (call.input_tokens or 0) - (call.cache_read_tokens or 0)
        ttft_ms = BASE_TTFT_MS + prefill_tokens * PREFILL_MS_PER_TOKEN
        call.ttft_ms = round(ttft_ms * rng.lognormvariate(0, 0.2))
        call.duration_ms = call.ttft_ms + output_tokens * OUTPUT_MS_PER_TOKEN
        yield call


def _get_active_deploy(feature: DemoFeature, hours_ago: float) -> DemoDeploy:
    return next(
        deploy
        for deploy in reversed(DEPLOYS_BY_SERVICE[feature.service])
        if deploy.hours_ago >= hours_ago
    )


def _generate_turns(feature: DemoFeature, until_us: int, rng: random.Random) -> Iterator[_DemoTurn]:
    for conversation_number, start_us in zip(
        count(1), _generate_arrival_times_us(feature, until_us, rng)
    ):
        conversation = (
            f"{feature.name}-chat-{conversation_number}"
            if feature.turn_count_range[1] > 1
            else None
        )
        history: list[JsonObject] = []
        for _ in range(rng.randint(*feature.turn_count_range)):
            # The last minute stays empty, so that every call has ended by `until_us`.
            if start_us > until_us - MINUTE_US:
                break
            for role in ("assistant", "user") if history else ("user",):
                token_count = round(feature.message_tokens * rng.uniform(0.4, 1.6))
                history = [
                    *history,
                    {"role": role, "content": generate_filler_text(token_count, rng)},
                ]
            yield _DemoTurn(start_us, conversation, history)
            start_us += round(rng.uniform(*feature.turn_gap_range_s) * SECOND_US)


def _generate_arrival_times_us(
    feature: DemoFeature, until_us: int, rng: random.Random
) -> Iterator[int]:
    """Yield Poisson arrivals at the peak rate, thinned according to the time of day."""
    peak_per_hour = feature.conversations_per_hour * (1 + DAILY_AMPLITUDE)
    time_us = until_us - WEEK_HOURS * HOUR_US
    while (time_us := time_us + round(rng.expovariate(peak_per_hour) * HOUR_US)) < until_us:
        angle = math.tau * (time_us - PEAK_HOUR_UTC * HOUR_US) / DAY_US
        if rng.uniform(0, 1 + DAILY_AMPLITUDE) < 1 + DAILY_AMPLITUDE * math.cos(angle):
            yield time_us
