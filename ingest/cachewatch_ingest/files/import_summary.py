"""The summary of an import: counts of files and records, errors and skipped files."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from cachewatch_ingest.files.parsed_batch import MAX_LISTED_ERRORS


class FileErrorEntry(Struct):
    file: str
    line: int | None  # None for a file-level error.
    cause: str


@dataclass
class ImportSummary:
    """The lists are capped at `MAX_LISTED_ERRORS`, but `errors` has every file-level error."""

    file_count_by_format: Counter[str] = field(default_factory=Counter)
    record_count: int = 0  # Accepted records. Several can describe the same call.
    new_call_count: int = 0
    error_count: int = 0
    errors: list[FileErrorEntry] = field(default_factory=list)
    skipped_file_count: int = 0
    skipped_files: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)

    def add_error(self, file_name: str, line_number: int | None, cause: str) -> None:
        self.error_count += 1
        self._append_error(FileErrorEntry(file_name, line_number, cause))

    def add_skipped_file(self, file_name: str) -> None:
        self.skipped_file_count += 1
        if len(self.skipped_files) < MAX_LISTED_ERRORS:
            self.skipped_files.append(file_name)

    def extend(self, other: ImportSummary) -> None:
        self.file_count_by_format += other.file_count_by_format
        self.error_count += other.error_count
        for error in other.errors:
            self._append_error(error)
        self.skipped_file_count += other.skipped_file_count
        self.skipped_files += other.skipped_files[: MAX_LISTED_ERRORS - len(self.skipped_files)]
        self.notes += other.notes

    def _append_error(self, error: FileErrorEntry) -> None:
        if error.line is None or len(self.errors) < MAX_LISTED_ERRORS:
            self.errors.append(error)
