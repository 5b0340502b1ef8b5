"""The secret key for stored prompt hashes. It is never written to the database or an export."""

import hashlib
import secrets
from pathlib import Path
from typing import Final

HASH_KEY_FILE: Final = "hash.key"


def compute_key_checksum(hash_key: str) -> bytes:
    """Return a checksum that distinguishes two keys but is too short to confirm a guessed key."""
    return hashlib.sha256(b"key check\0" + hash_key.encode()).digest()[:2]


def load_or_create_secret(path: Path) -> str:
    """Return the secret in `path`, creating it if missing. The caller must lock the directory."""
    if not path.exists():
        temporary_path = path.with_suffix(".new")
        temporary_path.touch(mode=0o600)
        temporary_path.write_text(secrets.token_urlsafe(32) + "\n", encoding="ascii")
        temporary_path.replace(path)
    return path.read_text(encoding="utf-8").strip()
