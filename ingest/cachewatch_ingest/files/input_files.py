"""Discovery and reading of input files, in directories, in archives or on standard input."""

import gzip
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path, PurePath, PurePosixPath
from typing import Final, cast

from cachewatch_ingest.files.record_splitting import BLOCK_BYTES

STANDARD_INPUT: Final = Path("-")

_READ_ERRORS: Final = (OSError, EOFError, zlib.error, tarfile.TarError)
_TAR_MAGIC_SLICE: Final = slice(257, 262)

type _BinaryStream = BufferedReader | gzip.GzipFile


@dataclass(frozen=True)
class InputFile:
    path: Path
    is_explicit: bool  # The user passed this path, so it is an error if the file is not a log.
    size_bytes: int = 0
    is_regular_file: bool = True  # False for a pipe, which the worker process cannot read.
    error_message: str | None = None


@dataclass
class InputStream:
    """One file's content. `error_message` is set if `read_blocks` stops at a read error."""

    name: str
    path: PurePath | None
    is_explicit: bool
    stream: _BinaryStream | None = None
    error_message: str | None = None

    def read_blocks(self) -> Iterator[bytes]:
        while self.stream is not None:
            block = bytearray()
            try:
                # Use short reads, to keep all the data before a corrupt section.
                while len(block) < BLOCK_BYTES and (part := self.stream.read1(BLOCK_BYTES)):
                    block += part
            except _READ_ERRORS as error:
                self.error_message = _format_read_error(error)
            if len(block) < BLOCK_BYTES or self.error_message:
                self.stream = None
            if block:
                yield bytes(block)


def find_files(paths: Iterable[Path]) -> list[InputFile]:
    """List each file under `paths` once, in a deterministic order.

    A symbolic link to a directory is followed only if it is in `paths`.
    """
    file_by_key: dict[object, InputFile] = {}

    def add_file(path: Path, is_explicit: bool) -> None:
        try:
            file_stat = path.stat()
        except OSError as error:
            add_error(error)
            return
        is_file = stat.S_ISREG(file_stat.st_mode)
        if is_explicit or is_file:  # Reading a pipe in a directory would block forever.
            key = (file_stat.st_dev, file_stat.st_ino) if file_stat.st_ino else path
            if is_explicit or key not in file_by_key:
                file_by_key[key] = InputFile(
                    path, is_explicit, file_stat.st_size, is_file and path.parts[1:2] != ("dev",)
                )

    def add_error(error: OSError) -> None:
        file_by_key[error.filename] = InputFile(
            Path(error.filename), True, error_message=_format_read_error(error)
        )

    for path in paths:
        if path == STANDARD_INPUT:
            file_by_key[path] = InputFile(path, True, is_regular_file=False)
        elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise)
            for directory, subdirectories, file_names in os.walk(path, onerror=add_error):
                subdirectories[:] = sorted(set(subdirectories) - {".git"})
                for name in sorted(file_names):
                    add_file(Path(directory, name), is_explicit=False)
        else:
            add_file(path, is_explicit=True)
    return list(file_by_key.values())


class InputFileReader:
    """Opens a file as one stream, or a tar archive as one stream per member."""

    def __init__(self, input_file: InputFile) -> None:
        self._input_file = input_file
        self._file: BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        file = self._file
        return file.tell() if file and not file.closed and file.seekable() else 0

    def open_streams(self) -> Iterator[InputStream]:
        input_file = self._input_file
        is_stdin = input_file.path == STANDARD_INPUT
        name = "standard input" if is_stdin else _escape_file_name(str(input_file.path))
        if input_file.error_message:
            yield InputStream(name, None, True, error_message=input_file.error_message)
            return
        try:
            path_or_fd = sys.stdin.fileno() if is_stdin else input_file.path
            with open(path_or_fd, "rb", closefd=not is_stdin) as file:
                self._file = file
                stream = _open_decompressed(file)
                if stream.peek(_TAR_MAGIC_SLICE.stop)[_TAR_MAGIC_SLICE] == b"ustar":
                    yield from _open_tar_members(name, stream)
                else:
                    path = None if is_stdin else input_file.path.resolve()
                    yield InputStream(name, path, input_file.is_explicit, stream)
        except _READ_ERRORS as error:
            yield InputStream(name, None, True, error_message=_format_read_error(error))


def _open_decompressed(file: BufferedReader) -> _BinaryStream:
    return gzip.GzipFile(fileobj=file, mode="rb") if file.peek(2)[:2] == b"\x1f\x8b" else file


def _open_tar_members(name: str, stream: _BinaryStream) -> Iterator[InputStream]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and not member.issparse():
                file = cast(BufferedReader, archive.extractfile(member))
                path = PurePosixPath(member.name)
                member_name = _escape_file_name(f"{name}/{path}")
                yield InputStream(member_name, path, False, _open_decompressed(file))


def _escape_file_name(name: str) -> str:
    """Escape the surrogates in `name`, because a file name need not be valid Unicode."""
    return name.encode(errors="backslashreplace").decode()


def _format_read_error(error: Exception) -> str:
    if isinstance(error, EOFError | tarfile.ReadError):
        return "the archive is truncated; the data up to that point was read"
    if isinstance(error, gzip.BadGzipFile | zlib.error | tarfile.TarError):
        return "the archive is corrupt; the data before the corrupt section was read"
    return f"cannot be read: {getattr(error, 'strerror', None) or error}"
