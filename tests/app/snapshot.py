"""Compare an output with its file in `snapshots/`.

To rewrite the files, set the interpreter of the installation that generates them (this
checkout's, or an earlier version's), then review the diff:

    UPDATE_SNAPSHOTS_WITH=.venv/bin/python .venv/bin/pytest tests/app/test_output_snapshots.py
"""

import json
import os
import re
import sys
from difflib import unified_diff
from pathlib import Path

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
UPDATE_PYTHON = os.environ.get("UPDATE_SNAPSHOTS_WITH")
CACHEWATCH_PYTHON = Path(UPDATE_PYTHON or sys.executable).absolute()

# The values of these keys are sentences, which may be reworded in any version.
PROSE_KEYS = {"explanation", "fix", "label", "notes", "recommendation", "sentence", "summary"}
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{6})?\+00:00")


def assert_text_snapshot(file_name, text):
    path = SNAPSHOT_DIRECTORY / file_name
    if UPDATE_PYTHON:
        path.write_text(text, "utf-8")
    expected = path.read_text("utf-8")
    diff = unified_diff(expected.splitlines(), text.splitlines(), str(path), "actual", lineterm="")
    assert text == expected, "\n".join([f"To update the snapshot, see {__file__}", *diff])


def assert_json_snapshot(name, value, masked_keys=()):
    """Compare as text, so that key order and `0` versus `0.0` are checked.

    Strings under `PROSE_KEYS` and `masked_keys` become `<time>` or `<text>`. Nulls stay.
    """
    masked_value = _mask_strings(value, PROSE_KEYS.union(masked_keys))
    assert_text_snapshot(f"{name}.json", json.dumps(masked_value, indent=2) + "\n")


def _mask_strings(value, masked_keys, key=None):
    match value:
        case dict():
            return {name: _mask_strings(item, masked_keys, name) for name, item in value.items()}
        case list():
            return [_mask_strings(item, masked_keys, key) for item in value]
        case str() if key == "snippet":
            return re.sub(r"# .*", "# <text>", value)
        case str() if value and key in masked_keys:
            return "<time>" if _ISO_TIME.fullmatch(value) else "<text>"
    return value
