"""The replay reproduces the reference hit token counts of published traces."""

import gzip
import json
from itertools import islice

import pytest

from cachewatch.cache_rules import CacheRules, RuleOverride
from cachewatch.call import BadRecordError, Call
from cachewatch.fingerprint import fill_fingerprint
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.whatif import compare_scenarios
from cachewatch_analysis.whatif.research_traces import replay_trace
from tests.support.calls import NOON_US
from tests.support.environment import require_shared_data


@pytest.mark.parametrize(
    ("name", "request_count", "input_tokens", "hit_tokens"),
    [
        ("mooncake_conversation", 12_031, 144_793_823, {None: 54_098_411, 300: 42_480_677}),
        ("mooncake_synthetic", 3_993, 61_194_628, {None: 39_852_661, 300: 36_417_948}),
        (
            "weka_claude_code_traces",
            48_658,
            6_006_837_305,
            {None: 5_788_219_136, 300: 5_502_887_808, 3600: 5_766_886_848},
        ),
    ],
)
def test_replay_matches_reference_hit_tokens(name, request_count, input_tokens, hit_tokens):
    result = replay_trace(require_shared_data(f"traces/{name}.jsonl.gz"), list(hit_tokens))
    assert (result.request_count, result.input_tokens) == (request_count, input_tokens)
    assert {row.ttl_s: row.hit_tokens for row in result.ttl_results} == hit_tokens


@pytest.mark.duckdb_only
def test_trace_stored_as_calls_has_same_hit_tokens(store, tmp_path):
    with gzip.open(require_shared_data("traces/mooncake_conversation.jsonl.gz")) as file:
        lines = list(islice(file, 2000))
    (tmp_path / "start.jsonl").write_bytes(b"".join(lines))
    expected = replay_trace(tmp_path / "start.jsonl", [None, 300]).ttl_results

    batch = []
    for index, line in enumerate(map(json.loads, lines)):
        input_tokens = line["input_length"]
        call = Call(
            str(index), NOON_US + 1000 * line["timestamp"], unreported_input_tokens=input_tokens
        )
        # Three bytes per token, so that even a block of one token can encode its hash ID.
        texts = [
            (chr(0x4E00 + hash_id % 20_000) + chr(0x4E00 + hash_id // 20_000) * 511)[
                : input_tokens - 512 * block_index
            ]
            for block_index, hash_id in enumerate(line["hash_ids"])
        ]
        fill_fingerprint(call, {"messages": [{"role": "user", "content": text} for text in texts]})
        batch.append(call)
    store.add_calls(batch)
    rules = CacheRules([RuleOverride(lifetimes_s=(43200, 300))])
    (result,) = compare_scenarios(AnalysisContext(store, rules=rules), CallFilter())
    hit_tokens = {scenario.name: scenario.replayed_read_tokens for scenario in result.scenarios}
    assert hit_tokens["12h"] == expected[0].hit_tokens > expected[1].hit_tokens == hit_tokens["5m"]


@pytest.mark.parametrize("line", ["{", '{"time": 1}', '{"timestamp": -1}'])
def test_invalid_line_error_has_path_and_line_number(tmp_path, line):
    valid_line = '{"timestamp": 0, "input_length": 5, "hash_ids": [1]}'
    (tmp_path / "trace.jsonl").write_text(f"{valid_line}\n\n{line}\n")
    with pytest.raises(BadRecordError, match=r"trace\.jsonl:3: "):
        replay_trace(tmp_path / "trace.jsonl", [None])
