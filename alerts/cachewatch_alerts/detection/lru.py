"""Insertion into a size-limited dict that evicts its least recently written entry."""


def put_lru_entry[Key, Value](table: dict[Key, Value], key: Key, value: Value, limit: int) -> None:
    if table.pop(key, None) is None and len(table) >= limit:
        del table[next(iter(table))]
    table[key] = value
