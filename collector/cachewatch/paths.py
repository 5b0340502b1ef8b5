"""The paths of the data directory and the spool."""

import os
from pathlib import Path

lazy from platformdirs import user_data_path  # Too slow to import during app start-up.


def get_data_directory() -> Path:
    """Return `CACHEWATCH_DATA`, or else the user's data directory. It may not exist yet."""
    return get_configured_data_directory() or user_data_path("cachewatch", appauthor=False)


def get_configured_data_directory() -> Path | None:
    configured_path = os.environ.get("CACHEWATCH_DATA")
    return Path(configured_path).expanduser().absolute() if configured_path else None


def get_spool_directory(data_directory: Path) -> Path:
    return data_directory / "spool"
