"""The KV caches of finished replies, kept so that a next turn reads only what is new."""

from collections.abc import Callable

from keras_xformer.generation.cache import KeyValueCache

_MOST_CACHES = 64

# A text that drops no more of a cache's last tokens than these is taken for its next turn.
_DROPPED_TOKENS = 16


class KeptCaches:
    """Caches of one row each. The least recently used go first, to stay within `budget` bytes."""

    def __init__(self, new_cache: Callable[[], KeyValueCache], budget: int) -> None:
        self._new_cache, self._budget = new_cache, budget
        self._caches: list[KeyValueCache] = []

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    def take(self, ids: list[int]) -> KeyValueCache:
        """A cache that holds as much of this text as any does. It is the caller's own."""
        best = max(self._caches, key=lambda cache: cache.count_known(0, ids), default=None)
        known = 0 if best is None else best.count_known(0, ids)
        if best is not None and known and best.lengths[0] - known <= _DROPPED_TOKENS:
            self._caches.remove(best)
            return best
        cache = self._new_cache()
        if best is not None and known:  # Such as a system prompt that two conversations share.
            cache.gather([(best, 0)], known)
        return cache

    def keep(self, cache: KeyValueCache, row: int) -> None:
        """Keep this row. A cache of one row is kept itself, and must not be used again."""
        if not (self._budget and cache.lengths[row]):
            return
        if len(cache) > 1:
            batch, cache = cache, self._new_cache()
            cache.gather([(batch, row)])
        if cache.nbytes <= self._budget:
            self._caches.append(cache)
        while self.nbytes > self._budget or len(self._caches) > _MOST_CACHES:
            del self._caches[0]
