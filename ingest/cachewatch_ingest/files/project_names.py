"""Inference of a coding agent's project name, without the project's parent directories."""

import re
from functools import lru_cache
from pathlib import PurePath, PureWindowsPath
from typing import Final

# A log directory's name is the project's path, with a dash for each non-alphanumeric character.
_ENCODED_PATH_PATTERN: Final = re.compile(r"-|[A-Za-z]--")


def get_log_directory_name(log_path: PurePath | None) -> str:
    """Return the name of the project's log directory. Subagent logs are in its subdirectories."""
    directories = list(log_path.parent.parts) if log_path else []
    if "subagents" in directories[2:]:
        directories = directories[: directories.index("subagents", 2) - 1]
    return directories[-1].strip("/").encode(errors="replace").decode() if directories else ""


def is_encoded_path(directory_name: str) -> bool:
    return _ENCODED_PATH_PATTERN.match(directory_name) is not None


def infer_project_from_log_directory(directory_name: str) -> str | None:
    if is_encoded_path(directory_name):
        return directory_name.rstrip("-").rpartition("-")[2] or None
    return directory_name or None


@lru_cache(maxsize=256)
def infer_project_from_cwd(working_directory: str, log_directory_name: str = "") -> str | None:
    """Return the name of the project's root directory.

    An agent can change into a subdirectory, so the root is the ancestor of `working_directory`
    that `log_directory_name` encodes, if there is one.
    """
    working_path = PureWindowsPath(working_directory[:4096])  # Splits at both / and \.
    for path in (working_path, *working_path.parents) if log_directory_name else ():
        if re.sub(r"[^A-Za-z0-9]", "-", str(path)) == log_directory_name:
            return path.name or None
    return working_path.name or None
