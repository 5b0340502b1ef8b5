"""The record of how this fixture was made. It runs only against commit 9feb426, with chdb.

    cd CHECKOUT_OF_9feb426 && PYTHONPATH=. .venv/bin/python PATH/generate.py

It writes `ENGINE.tar.zst` (the stored data) and `ENGINE.json` (what that commit's commands print
for it) beside itself. Each service is named after the state in which it leaves its alert.
"""

import json
import shutil
import tarfile
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import time_machine
from cachewatch.spool import encode_record
from cachewatch.spool_files import SpoolFiles
from cachewatch_analysis.selection import Selection
from cachewatch_app.ownership import Ownership, ServerAddress
from cachewatch_app.workspace import Workspace
from cachewatch_ingest.store.clickhouse.address import parse_address
from cachewatch_ingest.store.clickhouse.inbox import Inbox
from cachewatch_ingest.store.clickhouse.store import ClickHouseStore
from cachewatch_ingest.store.moving import move
from cachewatch_ingest.times import format_time
from tests.support.product import Product, wait_for

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, SECOND_US, Call, Loss, now_us
from cachewatch.fingerprint import fill_prompt
from cachewatch_alerts import shelf
from cachewatch_analysis import misses, rollup
from cachewatch_app.settings import Settings
from cachewatch_ingest.store import Store
from cachewatch_ingest.store.clickhouse import lease
from cachewatch_ingest.store.clickhouse.connection import Connection
from cachewatch_ingest.store.migrations import migrate
from tests.support.destinations import SlackMock, WebhookMock

OUTPUT_DIRECTORY = Path(__file__).parent
SHUTDOWN_US = 1_797_249_600_000_000  # 2026-12-14T12:00:00Z
HASH_KEY = "a key for tests"
SERVER_URL = "http://127.0.0.1:8318"
MODEL = {"provider": "anthropic", "model": "claude-sonnet-4-5"}
SYSTEM_PROMPT = "Answer the customer politely, and keep to the refund policy. " * 400
HIT = {"uncached_tokens": 20, "cache_read_tokens": 6000, "cache_write_tokens": 0}
MISS = {"uncached_tokens": 20, "cache_read_tokens": 0, "cache_write_tokens": 6000}
UNCACHED = {"uncached_tokens": 9000, "cache_read_tokens": 0, "cache_write_tokens": 0}
UNREPORTED = {"unreported_input_tokens": 6020}

# Every setting, role and block kind that a fingerprint encodes.
REQUEST = {
    "model": "claude-sonnet-4-5",
    "prompt_cache_key": "key",
    "cache_salt": "salt",
    "service_tier": "auto",
    "cached_content": "contents/1",
    "output_format": {"type": "json_object"},
    "speed": "fast",
    "verbosity": "low",
    "parallel_tool_calls": False,
    "tool_choice": "any",
    "thinking": {"type": "adaptive"},
    "reasoning_effort": "high",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "tools": [{"name": "find_order", "cache_control": {"ttl": "1h"}}],
    "system": [{"type": "text", "text": SYSTEM_PROMPT[:300], "cache_control": {"ttl": "5m"}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Where is it? " * 160}]},
        {"role": "user", "content": [{"type": "image", "source": {"data": "AAAA"}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Search."}]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "find_order"}]},
        {"role": "tool", "tool_call_id": "1", "content": "Shipped."},
        {"role": "system", "content": "Be brief."},
        {"role": "critic", "content": [{"type": "rating", "value": 3}]},
    ],
}


def make_calls(service, end_us, call_count, version, usage, interval_s=10, **fields):
    fields = {"feature": "reply", "environment": "production"} | MODEL | usage | fields
    calls = []
    for index in range(call_count):
        start_us = end_us - (call_count - index) * interval_s * SECOND_US
        call_id = f"{fields['feature']}-{start_us // SECOND_US}"
        calls.append(Call(call_id, start_us, service, version=version, **fields))
    return calls


def make_regression(service, end_us, **fields):
    """Sixty cache hits on v1, then twenty misses on v2, whose prompt starts with a timestamp."""
    calls = make_calls(service, end_us - 10 * MINUTE_US, 60, "v1", HIT, **fields)
    calls += make_calls(service, end_us, 20, "v2", MISS, interval_s=30, **fields)
    for call in calls:
        prefix = f"It is {format_time(call.start_us)}. " if call.version == "v2" else ""
        system = {"type": "text", "text": prefix + SYSTEM_PROMPT, "cache_control": {}}
        fill_prompt(call, {"system": [system], "messages": [{"role": "user", "content": "Hi"}]})
    return calls


def make_complete_call(call_id, **fields):
    """A call in which no field has its default value."""
    call = Call(
        call_id,
        SHUTDOWN_US - HOUR_US,
        service="complete",
        feature="summarize",
        version="v7",
        environment="staging",
        conversation="conversation-1",
        **MODEL,
        price_variant="processing=batch",
        status="aborted",
        duration_ms=1234.5,
        ttft_ms=321.5,
        uncached_tokens=101,
        cache_read_tokens=2002,
        cache_write_tokens=3003,
        cache_write_1h_tokens=404,
        cache_write_12h_tokens=505,
        unreported_input_tokens=606,
        output_tokens=77,
        reported_cost_usd=0.0625,
        provider_miss_reason="system_changed",
        source="hook",
        distance=1,
        trace_key=int.from_bytes(call_id.encode()),
        flags=17,
    )
    fill_prompt(call, REQUEST)
    assert tuple(msgspec.to_builtins(call)) == Call.__struct_fields__
    return msgspec.structs.replace(call, **fields)


def make_codex_session(session_id, parent_id, turn_count):
    """A rollout file. Its first turns repeat those of its ancestors."""
    session = {"id": session_id, "forked_from_id": parent_id}
    entries = [("session_meta", session), ("turn_context", {"model": "claude-sonnet-4-5"})]
    for turn in range(1, turn_count + 1):
        usage = {"input_tokens": 900 * turn, "cached_input_tokens": 0, "output_tokens": turn}
        entries.append(("event_msg", {"type": "token_count", "info": {"total_token_usage": usage}}))
    timestamp = format_time(SHUTDOWN_US - 2 * DAY_US)
    return "".join(
        json.dumps({"timestamp": timestamp, "type": entry_type, "payload": payload}) + "\n"
        for entry_type, payload in entries
    )


class Scenario:
    """The server's components on one store, under a frozen clock."""

    def __init__(self, directory, clock, database_url=None):
        self.clock = clock
        self.slack, self.webhook = SlackMock(), WebhookMock()
        settings = Settings(
            data=directory / "data",
            database_url=database_url,
            alerts={
                "slack_webhook_url": self.slack.url,
                "webhook_url": self.webhook.url,
                "webhook_secret": self.webhook.secret,
            },
            **msgspec.toml.decode((OUTPUT_DIRECTORY / "cachewatch.toml").read_bytes()),
        )
        self.workspace = Workspace(settings, SERVER_URL)
        self.store, self.alerts = self.workspace.store, self.workspace.alerts

    def close(self):
        self.workspace.close()
        self.slack.close()
        self.webhook.close()

    def set_time(self, time_us):
        self.clock.move_to(time_us / SECOND_US)

    def add_calls(self, calls):
        assert not self.store.add(calls).refusals
        self.alerts.tick(now_us())
        self.alerts.catch_up()

    def send_notifications(self, status=200):
        """Pass the group wait and send. Until the next call, destinations answer `status`."""
        for destination in (self.slack, self.webhook):
            destination.recover()
            destination.answer_next(status, repeat_count=100)
        self.clock.shift(10)
        self.alerts.tick(now_us())
        outbox = self.alerts._outbox
        wait_for(lambda: all(d.attempts or d.status != "pending" for d in outbox._in_order()))

    def find_alert_id(self, service):
        [view] = self.alerts.alerts(Selection(service=(service,)))
        return view.id

    def write_history(self):
        self.set_time(SHUTDOWN_US - 7 * DAY_US)
        self.add_calls(make_regression("idle", now_us()))
        self.send_notifications()
        self.clock.shift(2 * 3600)
        self.add_calls(make_regression("idle", now_us(), feature="search"))
        self.send_notifications()  # An update.
        self.clock.shift(25 * 3600)
        self.add_calls(make_calls("idle", now_us(), 5, "v2", MISS))
        self.send_notifications()  # A reminder.

        self.set_time(SHUTDOWN_US - DAY_US)
        self.add_calls(make_calls("costs-more", now_us(), 200, "v1", MISS, interval_s=600))
        self.add_calls(make_calls("never-cached", now_us(), 500, "v1", UNCACHED, prompt_hash="p"))
        self.add_calls(make_calls("telemetry", now_us() - HOUR_US, 60, "v1", HIT))
        self.add_calls(make_calls("telemetry", now_us(), 120, "v2", UNREPORTED, interval_s=30))
        self.send_notifications()

        self.add_calls(make_regression("skipped", now_us()))
        self.send_notifications(400)
        self.clock.shift(600)
        self.add_calls(make_calls("skipped", now_us(), 60, "v3", HIT))
        self.send_notifications()

    def write_open_alerts(self):
        self.set_time(SHUTDOWN_US - 2 * MINUTE_US)
        self.alerts.mute(7 * DAY_US, service="mute*", feature="reply")
        self.alerts.mute(2 * DAY_US, alert_id=self.find_alert_id("telemetry"))
        for service in ("notified", "muted", "accepted"):
            self.add_calls(make_regression(service, now_us()))
        self.alerts.accept(self.find_alert_id("accepted"))
        self.send_notifications()
        for service, status in (("failed", 400), ("pending", 500)):
            self.add_calls(make_regression(service, now_us()))
            self.send_notifications(status)

        self.set_time(SHUTDOWN_US)
        misses.refresh(self.workspace.ledger, 1200)  # Leaves a checkpoint.
        self.store.add([make_complete_call("stored"), make_complete_call("merged", ttft_ms=None)])
        self.store.add([make_complete_call("merged", source="framework", distance=3)])
        self.store.add_losses([Loss("stored", now_us(), "complete", "spool full", 3)])
        self.add_calls(make_regression("waiting", now_us()))
        rollup.refresh(self.workspace.ledger)
        misses.refresh(self.workspace.ledger)

    def get_pending_requests(self):
        slack, webhook = self.slack.requests[-1], self.webhook.requests[-1]
        return {
            "slack_body": slack.body.decode(),
            "webhook_body": webhook.body.decode(),
            "webhook_id": webhook.headers["webhook-id"],
        }


def write_spool_and_address(data_directory):
    spool = SpoolFiles(data_directory / "spool")
    spool.append(encode_record(make_complete_call("sealed")))
    spool.append(encode_record(Loss("sealed", now_us(), "complete", "queue full", 5)))
    spool.take()
    spool.append(encode_record(make_complete_call("open")))
    spool.append(encode_record(make_complete_call("damaged"))[:-20])
    Ownership(data_directory).announce(ServerAddress(SERVER_URL, "a run key for tests"))


def write_inbox(url):
    with closing(Inbox(url, HASH_KEY)) as inbox:
        batch = inbox.screen([make_complete_call("inbox", start_us=SHUTDOWN_US - 5 * HOUR_US)])
        batch.losses.append(Loss("inbox", now_us(), "complete", "queue full", 7))
        inbox.add_screened([batch])
        # Only `any_time` finds the stored copy of this call, two days earlier.
        replayed = make_complete_call("stored", start_us=SHUTDOWN_US - 2 * DAY_US)
        inbox.add_screened([inbox.screen([replayed], any_time=True)], any_time=True)


def write_uncommitted_row(store):
    """Leave a transaction id in the manifest's `unfinished`, as a crash would."""
    committed = [Loss("committed", now_us(), "complete", "spool full", 11)]
    with suppress(InterruptedError), store.db.transaction():
        store.add_losses([Loss("uncommitted", now_us(), "complete", "spool full", 1000)])
        thread = threading.Thread(target=store.add_losses, args=(committed,))
        thread.start()
        thread.join()
        raise InterruptedError


def run_move(directory, url, step_count=None):
    with (
        closing(Store.open(directory / "data")) as source,
        closing(ClickHouseStore(url, HASH_KEY)) as target,
    ):
        migrate(target.db, "alerts", shelf.MIGRATIONS)
        for step_number, _ in enumerate(move(source, target, shelf.TABLES, 100), start=1):
            if step_number == step_count:
                return


def compact_chdb(url):
    """Merge parts, as ClickHouse would in time, for a small archive. Return the last manifest."""
    with closing(Connection(parse_address(url))) as connection:
        for database, table in connection.rows("SELECT DISTINCT database, table FROM system.parts"):
            connection.run(f"OPTIMIZE TABLE {database}.{table} FINAL")
        inactive_parts = connection.rows("SELECT path FROM system.parts WHERE NOT active")
        [(manifest,)] = connection.rows("SELECT manifest FROM cachewatch.manifests")
    for (path,) in inactive_parts:
        shutil.rmtree(path, ignore_errors=True)
    return json.loads(manifest)


def set_process_clock(product, time_us):
    (product.working_directory.parent / "sitecustomize.py").write_text(
        f"import time_machine; time_machine.travel({time_us / SECOND_US}, tick=False).start()"
    )
    product.env |= {
        "PYTHONPATH": str(product.working_directory.parent),
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def write_store(directory, engine, clock):
    """Return the expected values that no command prints."""
    product = Product(directory)
    product.data_directory.mkdir(parents=True)
    (product.data_directory / "hash.key").write_text(HASH_KEY + "\n")
    with closing(Scenario(directory, clock)) as scenario:
        scenario.write_history()
    sessions_path = directory.parent / "sessions.jsonl"
    sessions_path.write_text(
        make_codex_session("root", None, 1) + make_codex_session("child", "root", 2)
    )
    set_process_clock(product, now_us())
    assert product.run("import", sessions_path).returncode == 0
    url = f"chdb://{directory}/chdb" if engine == "chdb" else None
    if url:
        run_move(directory, url)
        run_move(directory, f"{url}?database=interrupted", step_count=1)
    with closing(Scenario(directory, clock, url)) as scenario:
        scenario.write_open_alerts()
        expected = {"pending": scenario.get_pending_requests()}
        if url:
            write_uncommitted_row(scenario.store)
    if url:
        write_inbox(url)
        expected["manifest"] = compact_chdb(url)
    write_spool_and_address(product.data_directory)
    (directory / "grandchild.jsonl").write_text(make_codex_session("grandchild", "child", 3))
    return expected


def query_store(directory, engine):
    """What the commands and the server of this commit give for a copy of the stored data."""
    shutil.copy(OUTPUT_DIRECTORY / "cachewatch.toml", directory)
    with closing(Product(directory)) as product:
        set_process_clock(product, SHUTDOWN_US + 10 * MINUTE_US)
        if engine == "chdb":
            product.env["CACHEWATCH_DATABASE_URL"] = f"chdb://{directory}/chdb"
        expected = {
            "alerts": product.run_json("alerts", "list")["alerts"],
            "report": product.run_json("report", "--by", "service,version"),
            "findings": [
                {key: finding[key] for key in ("service", "feature", "cause", "calls")}
                for finding in product.run_json("why", "--service", "notified")["findings"]
            ],
        }
        server = product.start_server()
        metrics = server.http.get("/metrics").text.splitlines()
        expected["losses"] = [line for line in metrics if line.startswith("cachewatch_dropped")]
        line = {"time": format_time(SHUTDOWN_US - HOUR_US), "service": "complete", "usage": None}
        expected["call_log"] = [
            line | MODEL | {"id": "merged"},  # A third copy, which is merged with the stored two.
            line | MODEL | {"id": "new", "request": REQUEST},
        ]
        server.http.post("/v1/calls", json=expected["call_log"]).raise_for_status()
        export = product.run("export", "-", "--service", "complete").stdout
        expected["export"] = [json.loads(line) for line in export.splitlines()]
    return expected


def strip_owner(member):
    if member.name.endswith(("lock", "/status")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    lease._PROCESS = "example/0"  # Keeps the host name out of the leases.
    for engine in ("duckdb", "chdb"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, copy = Path(temporary_directory, "store"), Path(temporary_directory, "copy")
            with time_machine.travel(SHUTDOWN_US / SECOND_US - 8 * 86400, tick=False) as clock:
                expected = write_store(directory, engine, clock)
            archive_path = OUTPUT_DIRECTORY / f"{engine}.tar.zst"
            with tarfile.open(archive_path, "w:zst", level=22) as archive:
                archive.add(directory, ".", filter=strip_owner)
            shutil.unpack_archive(archive_path, copy)
            expected |= query_store(copy, engine)
        (OUTPUT_DIRECTORY / f"{engine}.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
