"""Compares the top finding of `why` with the label of each simulated case."""

from collections.abc import Iterable

from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import MissFinding, query_miss_findings
from cachewatch_analysis.query_context import AnalysisContext
from tests.support.miss_simulation.cases import LABELLED_CASES
from tests.support.miss_simulation.generator import LabelledCase, generate_case_calls


def find_misclassifications(
    analysis_context: AnalysisContext, seeds: Iterable[int]
) -> tuple[int, list[str]]:
    """Store and classify one run per case, request format and seed.

    Return the run count, and a description of each run whose top avoidable finding differs from
    the case's label.
    """
    case_by_service: dict[str, LabelledCase] = {}
    for seed in seeds:
        calls = []
        for case in LABELLED_CASES:
            for request_format in case.request_formats:
                service = f"{case.name} / {request_format} / {seed}"
                case_by_service[service] = case
                calls += generate_case_calls(case, request_format, seed, service)
        analysis_context.store.add_calls(calls)
    top_finding_by_service: dict[str, MissFinding] = {}
    for finding in query_miss_findings(analysis_context, CallFilter()):
        if finding.is_avoidable:
            top_finding_by_service.setdefault(finding.service, finding)
    misclassifications = []
    for service, case in case_by_service.items():
        finding = top_finding_by_service.get(service)
        actual_label = (finding.cause, finding.part, finding.change) if finding else ()
        if actual_label[: len(case.label) or None] != case.label:
            description = finding and finding.description
            misclassifications.append(
                f"{service}: expected {case.label}, got {actual_label} {description}"
            )
    return len(case_by_service), misclassifications
