"""The `cachewatch move` command."""

from contextlib import ExitStack, closing

from cachewatch_app.app_context import open_store
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import lock_data_directory
from cachewatch_app.progress import ProgressReporter
from cachewatch_app.settings import load_settings, reveal_secret
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.store.call_store import DATABASE_FILE
from cachewatch_ingest.store.hash_key import HASH_KEY_FILE
from cachewatch_ingest.store.migrations import apply_migrations
from cachewatch_ingest.store.transfer import count_calls, transfer_store
lazy from cachewatch_alerts.storage import document_store


def run_command() -> None:
    """Copy the DuckDB database to CACHEWATCH_DATABASE_URL. If interrupted, run it again."""
    settings = load_settings()
    if not settings.database_url:
        raise UserError("Set CACHEWATCH_DATABASE_URL to the ClickHouse database to move to.")
    if not (settings.data / DATABASE_FILE).exists():
        raise UserError(
            f"There is no DuckDB database in {settings.data}. Set CACHEWATCH_DATA to its directory."
        )
    with ExitStack() as stack:
        stack.enter_context(closing(lock_data_directory(settings)))
        source = stack.enter_context(
            closing(CallStore.open(settings.data, reveal_secret(settings.hash_key)))
        )
        target = stack.enter_context(closing(open_store(settings)))
        for store in (source, target):
            apply_migrations(store.db, "alerts", document_store.MIGRATIONS)
        call_count = count_calls(source)
        with ProgressReporter("Moving", call_count) as progress:
            for copied_count in transfer_store(source, target, document_store.TABLES):
                progress.report_progress(copied_count, copied_count)
    print(f"Copied {call_count:,} calls and the alert history to ClickHouse.")
    key_path = settings.data / HASH_KEY_FILE
    key_source = "its current value" if settings.hash_key else f"the text in {key_path}"
    print(
        f"Wherever cachewatch runs, set CACHEWATCH_DATABASE_URL, and set CACHEWATCH_HASH_KEY to "
        f"{key_source}, so that new prompts can be compared with the moved ones.\n"
        f"{settings.data / DATABASE_FILE} is kept. Delete it after you have verified the copy."
    )
