"""The JSON output of commands and of the HTTP API.

Keys are a public contract, so each is a string literal: renaming a field must not rename its key.
Structs are not `JsonValue`s, so mypy rejects one that has no serializer.
"""

import msgspec

type JsonValue = bool | int | float | str | list[JsonValue] | JsonObject | None
type JsonObject = dict[str, JsonValue]


def encode_json(document: JsonObject) -> bytes:
    return msgspec.json.encode(document)
