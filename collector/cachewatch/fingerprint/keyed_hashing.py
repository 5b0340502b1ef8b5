"""Replaces a fingerprint's digests with MACs, so stored data cannot confirm a guessed prompt."""

import struct
from hashlib import blake2b, blake2s
from typing import Final

from cachewatch.call import Call
from cachewatch.fingerprint import layout
from cachewatch.fingerprint.decoding import decode_packed_fingerprint, decode_static_prefix
from cachewatch.fingerprint.generational_cache import GenerationalCache
from cachewatch.fingerprint.layout import PLAIN_RECORD, PackedSegments, StaticPrefix

# Records are cached in groups of this size, so a conversation's history takes fewer lookups.
_GROUP_BYTES: Final = 8 * PLAIN_RECORD.size
_DIGEST_FORMAT: Final = struct.Struct("<I")
_RECORD_FIELDS_FORMAT: Final = struct.Struct("5s" + "4s" * 6)


class KeyedHasher:
    def __init__(self, secret: bytes) -> None:
        self._hasher = blake2s(key=blake2b(secret, digest_size=32).digest())
        self.key_id = int.from_bytes(self._compute_mac(b"key id")[:4]) or 1
        self._static_prefix_cache = GenerationalCache[bytes, tuple[bytes, str, str]](8_000_000)
        self._chunk_cache = GenerationalCache[bytes, bytes](32_000_000)
        self._mac_cache = GenerationalCache[bytes, bytes](4_000_000)

    def apply_key(self, call: Call) -> None:
        """Key `call.fingerprint` in place, and `call.prompt_hash` if it was derived from it.

        An already keyed fingerprint and a user-supplied prompt hash are left unchanged. Raises
        `BadRecordError` if the fingerprint is invalid.
        """
        if call.fingerprint is None:
            return
        packed = decode_packed_fingerprint(call.fingerprint)
        if packed.key_id != layout.PLAIN_KEY_ID:
            decode_static_prefix(packed.static_prefix, packed.key_id)
            return
        cached = self._static_prefix_cache.current_generation.get(packed.static_prefix)
        entry = cached or self._key_static_prefix(packed.static_prefix)
        packed.static_prefix, plain_hash, keyed_hash = entry
        packed.key_id = self.key_id
        packed.records = self._key_records(packed.records)
        packed.setting_digests = [
            (index, int.from_bytes(self._key_digest(_DIGEST_FORMAT.pack(digest))[:4]))
            for index, digest in packed.setting_digests
        ]
        if packed.segments:
            packed.segments = self._key_segments(packed.segments)
        call.fingerprint = layout.pack_struct(packed)
        if call.prompt_hash in (None, plain_hash):
            call.prompt_hash = keyed_hash

    def _compute_mac(self, data: bytes) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(data)
        return hasher.digest()

    def _key_digest(self, digest: bytes) -> bytes:
        cached = self._mac_cache.current_generation.get(digest)
        return cached or self._mac_cache.put(digest, self._compute_mac(digest), 0)

    def _key_static_prefix(self, data: bytes) -> tuple[bytes, str, str]:
        """Return the keyed static prefix, its plain prompt hash and its keyed prompt hash."""
        static_prefix = decode_static_prefix(data, layout.PLAIN_KEY_ID)
        records, segments = (
            self._key_records(static_prefix.records),
            self._key_segments(static_prefix.segments),
        )
        keyed = layout.pack_struct(StaticPrefix(static_prefix.tool_names, records, segments))
        entry = keyed, layout.compute_prompt_hash(data), self._compute_mac(data)[:8].hex()
        return self._static_prefix_cache.put(data, entry, 2 * len(data) + 200)

    def _key_records(self, records: bytes) -> bytes:
        get_cached = self._chunk_cache.current_generation.get
        grouped_length = len(records) - len(records) % _GROUP_BYTES
        groups = [
            records[offset : offset + _GROUP_BYTES]
            for offset in range(0, grouped_length, _GROUP_BYTES)
        ]
        keyed = [get_cached(group) or self._key_group(group) for group in groups]
        return b"".join(keyed) + self._key_each_record(records[grouped_length:])

    def _key_group(self, group: bytes) -> bytes:
        keyed = self._chunk_cache.get_from_previous_generation(group) or self._key_each_record(
            group
        )
        return self._chunk_cache.put(group, keyed, 2 * _GROUP_BYTES)

    def _key_each_record(self, records: bytes) -> bytes:
        get_cached, record_size = self._chunk_cache.current_generation.get, PLAIN_RECORD.size
        plain_records = [
            records[offset : offset + record_size] for offset in range(0, len(records), record_size)
        ]
        return b"".join(
            [get_cached(record) or self._key_record(record) for record in plain_records]
        )

    def _key_record(self, record: bytes) -> bytes:
        """Key one record. Each field uses different MAC bytes, so equal fields look different."""
        flags_and_size, *digests = _RECORD_FIELDS_FORMAT.unpack(record)
        macs = {digest: self._compute_mac(digest) for digest in set(digests)}
        exact, whitespace, key_order, timestamps, ids, order = map(macs.__getitem__, digests)
        keyed = (
            exact[:4]
            + whitespace[4:6]
            + key_order[6:8]
            + timestamps[8:10]
            + ids[10:12]
            + order[12:14]
        )
        return self._chunk_cache.put(record, flags_and_size + keyed, 0)

    def _key_segments(self, segments: list[PackedSegments]) -> list[PackedSegments]:
        return [
            PackedSegments(
                entry.block_index, entry.character_count, self._key_segment_digests(entry.digests)
            )
            for entry in segments
        ]

    def _key_segment_digests(self, digests: bytes) -> bytes:
        # The prefix gives the key a length that no record or group in the same cache can have.
        key = b"s" + digests
        if keyed := self._chunk_cache.current_generation.get(key):
            return keyed
        keyed = b"".join(
            [
                self._key_digest(digests[offset : offset + 4])[14:16]
                for offset in range(0, len(digests), 4)
            ]
        )
        return self._chunk_cache.put(key, keyed, 2 * len(digests))
