"""Accuracy of the top finding of `why` on model-labelled traffic.

Usage: python -m bench.why_accuracy [FIRST_SEED [SEED_COUNT]]
"""

import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store import CallStore
from tests.support.miss_simulation.accuracy import find_misclassifications


def main(first_seed: int = 100, seed_count: int = 3) -> None:
    total_run_count, error_count = 0, 0
    for seed in range(first_seed, first_seed + seed_count):
        with TemporaryDirectory() as directory, closing(CallStore.open(Path(directory))) as store:
            run_count, misclassifications = find_misclassifications(AnalysisContext(store), [seed])
        total_run_count += run_count
        error_count += len(misclassifications)
        for misclassification in misclassifications:
            print(misclassification)
    correct_count = total_run_count - error_count
    print(
        f"Top finding correct in {correct_count} of {total_run_count} runs: "
        f"{correct_count / total_run_count:.1%}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
