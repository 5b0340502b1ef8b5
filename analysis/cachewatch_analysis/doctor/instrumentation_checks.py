"""Checks for fields that the instrumentation omitted: token counts, labels and fingerprints."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from cachewatch.call import UNKNOWN, CallFlag
from cachewatch_analysis.doctor.recent_calls import RecentCallGroup
from cachewatch_analysis.doctor.results import DiagnosticProblem
from cachewatch_analysis.formatting import format_quantity

_MAX_LISTED_NAMES: Final = 3
_EXCLUSION_NOTE: Final = "Such calls are excluded from tokens, costs and the hit ratio."


class _ProblemTemplate(NamedTuple):
    symptom: str  # Follows the call count, so it must fit both "1 call" and "2 calls".
    consequence: str
    fix: str
    snippet: str | None = None
    severity: Literal["problem", "advice"] = "problem"


_TEMPLATE_BY_KIND: Final = {
    "stream_without_usage": _ProblemTemplate(
        "streamed a response without usage",
        _EXCLUSION_NOTE,
        "On OpenAI Chat and compatible APIs, request usage in the stream. On other APIs, the "
        "instrumentation omitted it: upgrade the instrumentation, or call cachewatch.instrument().",
        'stream_options={"include_usage": True}',
    ),
    "attributes_dropped": _ProblemTemplate(
        "had a span truncated by the attribute limit",
        "The cache token counts, the model and the prompt may be missing.",
        "Raise the limit in the app's environment, or stop recording message content.",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=4096",
    ),
    "sampled": _ProblemTemplate(
        "came from sampled traces",
        "Call counts and costs are too low.",
        "Call cachewatch.instrument(), which the sampler does not affect, or keep every LLM span.",
        "OTEL_TRACES_SAMPLER=always_on",
    ),
    "no_cache_counts": _ProblemTemplate(
        "reported input tokens but no cache token counts",
        _EXCLUSION_NOTE,
        "Call cachewatch.instrument(), or upgrade the instrumentation. If the model server omits "
        "the counts, start vLLM with --enable-prompt-tokens-details or SGLang with "
        "--enable-cache-report. Bedrock reports them only for a request with a cachePoint.",
    ),
    "compaction": _ProblemTemplate(
        "included a compaction for which the span has no cache token counts",
        "The compaction is excluded from costs.",
        "Call cachewatch.instrument(), which reads the usage from the provider's response.",
    ),
    "no_usage": _ProblemTemplate(
        "succeeded without usage",
        _EXCLUSION_NOTE,
        "Record each response's usage object as the provider returned it. A stream on OpenAI Chat "
        'has one only with stream_options={"include_usage": True}.',
    ),
    "aborted": _ProblemTemplate(
        "ended before the stream delivered its usage",
        _EXCLUSION_NOTE,
        "Read streams to the end where you can. The provider bills their input either way.",
        severity="advice",
    ),
    "no_model": _ProblemTemplate(
        "had no model name",
        "Such calls have no price.",
        "Set gen_ai.request.model on the span, or `model` in the call log.",
    ),
    "no_version": _ProblemTemplate(
        "had no version",
        "A regression cannot be traced to a deploy.",
        "Pass version= to cachewatch.instrument(), set service.version on the OpenTelemetry "
        "resource, or add `version` to the call log.",
        "OTEL_RESOURCE_ATTRIBUTES=service.version=1.2.3",
    ),
    "no_service": _ProblemTemplate(
        "had no service name",
        "Calls from different apps cannot be distinguished.",
        "Pass service= to cachewatch.instrument(), set OTEL_SERVICE_NAME, or add `service` to the "
        "call log.",
        "OTEL_SERVICE_NAME=my-app",
        severity="advice",
    ),
    "no_feature": _ProblemTemplate(
        "had no feature name",
        "A regression in one prompt can be masked by calls with other prompts.",
        "Wrap the calls in cachewatch.feature(), or set the span attribute cachewatch.feature.",
        'with cachewatch.feature("support-reply"):',
        severity="advice",
    ),
    "no_fingerprint": _ProblemTemplate(
        "had no prompt to fingerprint",
        "Cache misses cannot be traced to a location in the prompt.",
        "Call cachewatch.instrument(), enable content capture in the instrumentation, or add "
        "`request` to the call log. Only hashes are stored.",
        severity="advice",
    ),
}


def check_instrumentation(groups: list[RecentCallGroup]) -> list[DiagnosticProblem]:
    """Return one problem per kind and service, in the order of `_TEMPLATE_BY_KIND`."""
    groups_by_kind: dict[str, dict[str, list[RecentCallGroup]]] = {
        kind: defaultdict(list) for kind in _TEMPLATE_BY_KIND
    }
    for group in groups:
        for kind in _find_problem_kinds(group):
            groups_by_kind[kind][group.service].append(group)
    return [
        _build_problem(kind, service, affected_groups)
        for kind, groups_by_service in groups_by_kind.items()
        for service, affected_groups in sorted(groups_by_service.items())
    ]


def _find_problem_kinds(group: RecentCallGroup) -> Iterator[str]:
    is_successful = group.status == "ok"
    if group.flags & CallFlag.ATTRIBUTES_DROPPED:
        yield "attributes_dropped"
    elif not group.has_cache_counts and group.status != "error":
        yield _classify_unreported_calls(group)
    condition_by_kind = {
        "sampled": group.flags & CallFlag.SAMPLED,
        "compaction": group.has_cache_counts and group.has_unreported_input,
        "no_model": is_successful and group.model == UNKNOWN,
        "no_version": not group.has_version,
        "no_service": group.service == UNKNOWN,
        "no_feature": not group.has_feature,
        "no_fingerprint": is_successful and not group.has_fingerprint,
    }
    yield from (kind for kind, condition in condition_by_kind.items() if condition)


def _classify_unreported_calls(group: RecentCallGroup) -> str:
    if group.status == "aborted":
        return "aborted"
    if group.flags & CallFlag.STREAM_WITHOUT_USAGE:
        return "stream_without_usage"
    return "no_cache_counts" if group.has_unreported_input else "no_usage"


def _build_problem(kind: str, service: str, groups: list[RecentCallGroup]) -> DiagnosticProblem:
    template = _TEMPLATE_BY_KIND[kind]
    call_count = sum(group.call_count for group in groups)
    sources = _format_names({group.source for group in groups})
    models = _format_names({group.model for group in groups})
    return DiagnosticProblem(
        kind=kind,
        severity=template.severity,
        service=service,
        call_count=call_count,
        last_seen_us=max(group.last_us for group in groups),
        summary=f"{format_quantity(call_count, 'call')} {template.symptom} "
        f"(source: {sources}; model: {models}). {template.consequence}",
        fix=template.fix,
        snippet=template.snippet,
    )


def _format_names(names: set[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + suffix
