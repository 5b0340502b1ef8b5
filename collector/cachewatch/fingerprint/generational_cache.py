"""A size-bounded cache that approximates LRU eviction with two generations."""


class GenerationalCache[K, V]:
    """Evicts a whole generation at a time, so that a hit costs one dict lookup.

    Callers read `current_generation` first. On a miss they call `get_from_previous_generation` and
    `put` the value again, so entries in use survive. A race between threads only repeats work.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.current_generation: dict[K, V] = {}
        self._previous_generation: dict[K, V] = {}
        self._capacity_bytes = capacity_bytes
        self._used_bytes = 0

    def get_from_previous_generation(self, key: K) -> V | None:
        return self._previous_generation.get(key)

    def put(self, key: K, value: V, size_bytes: int) -> V:
        self._used_bytes += size_bytes + 200  # The overhead of a dict entry and object headers.
        if self._used_bytes > self._capacity_bytes // 2:
            self._previous_generation, self.current_generation = self.current_generation, {}
            self._used_bytes = size_bytes
        self.current_generation[key] = value
        return value
