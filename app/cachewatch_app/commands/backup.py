"""The `cachewatch backup` command."""

import shutil
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from typer import Argument

from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import OperationExecutor
from cachewatch_app.operations.exporting import SNAPSHOT_FILE, write_snapshot
from cachewatch_app.settings import load_settings
from cachewatch_ingest.store.call_store import DATABASE_FILE
from cachewatch_ingest.store.hash_key import HASH_KEY_FILE


def run_command(
    output_directory: Annotated[Path, Argument(metavar="folder", help="A new or empty directory.")],
) -> None:
    """Copy the database, even while serving. To restore, set CACHEWATCH_DATA to the copy."""
    settings = load_settings()
    settings.endpoint = None  # The snapshot is read from the data directory, not over HTTP.
    if not (settings.data / DATABASE_FILE).exists() and not settings.database_url:
        raise UserError(
            f"There is no database in {settings.data}. Run this command on the server's host."
        )
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if any(output_directory.iterdir()):
            raise UserError(f"{output_directory} is not empty. A backup never overwrites files.")
        with FileLock(settings.data / "backup.lock"), OperationExecutor(settings) as executor:
            executor.execute_operation(write_snapshot, None)
            if (settings.data / HASH_KEY_FILE).exists():
                shutil.copy(settings.data / HASH_KEY_FILE, output_directory)
            # Renamed last, so that an interrupted copy between file systems is not a valid backup.
            shutil.move(settings.data / SNAPSHOT_FILE, output_directory / SNAPSHOT_FILE)
            (output_directory / SNAPSHOT_FILE).rename(output_directory / DATABASE_FILE)
    except OSError as error:
        raise UserError(
            f"Cannot write the backup to {output_directory}: {error.strerror}"
        ) from None
    print(f"Backed up to {output_directory}")
