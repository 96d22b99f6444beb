"""The KV caches of finished replies, kept so that a next turn reads only what is new."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable

from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.claims import Claim, Proof

_MOST_CACHES = 64  # Of one client.
_MOST_TURNS = 8  # How far back a conversation can be taken up again.

# A text that drops no more of a cache's last tokens than these is taken for its next turn.
_DROPPED_TOKENS = 16

# For each turn of a conversation, how many of a cache's first tokens its proof gives a right to.
Turns = dict[Proof, int]


@dataclasses.dataclass(eq=False)
class _Kept:
    cache: KeyValueCache
    client: Hashable
    cache_key: Hashable
    turns: Turns
    nbytes: int

    def has_key_of(self, claim: Claim) -> bool:
        return self.cache_key is not None and self.cache_key == claim.cache_key


class KeptCaches:
    """Caches of one row each, within `budget` bytes.

    The oldest of the client that holds the most goes first, so each client is sure of its share.
    """

    def __init__(self, new_cache: Callable[[], KeyValueCache], budget: int) -> None:
        self._new_cache, self._budget = new_cache, budget
        self._kept: list[_Kept] = []

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in self._kept)

    def take(self, ids: list[int], claim: Claim) -> tuple[KeyValueCache, Turns]:
        """The caller's own cache, with as much of this text as the claim gives a right to."""
        own = [kept for kept in self._kept if kept.client == claim.client]
        held = claim.among({proof for kept in own for proof in kept.turns})

        def count_known(kept: _Kept) -> int:
            if kept.has_key_of(claim):
                return kept.cache.count_known(0, ids)
            most = max((kept.turns[proof] for proof in held & kept.turns.keys()), default=0)
            return kept.cache.count_known(0, ids[: most + 1])

        best = max(reversed(own), key=count_known, default=None)
        if best is None or not (known := count_known(best)):
            return self._new_cache(), {}
        # A stranger can have a plain text continued by one token of their choice, as a guess at
        # prompts to come. So a request that begins with such a text leaves no trace on its cache.
        goes_on = claim.is_chat or best.has_key_of(claim)
        turns = {x: min(count, known) for x, count in best.turns.items()} if goes_on else {}
        if goes_on and best.cache.lengths[0] - known <= _DROPPED_TOKENS:
            self._kept.remove(best)
            best.cache.truncate(0, known)
            return best.cache, turns
        cache = self._new_cache()
        cache.gather([(best.cache, 0)], known)
        return cache, turns

    def has_use_for(self, claim: Claim, turns: Turns) -> bool:
        """Whether any request could ever claim such a cache."""
        return bool(self._budget and (turns or claim.cache_key is not None))

    def keep(self, cache: KeyValueCache, claim: Claim, turns: Turns) -> None:
        """Keep a cache of one row, which the caller must not use again."""
        if not cache.lengths[0] or cache.nbytes > self._budget:
            return
        latest = dict(list(turns.items())[-_MOST_TURNS:])
        self._kept.append(_Kept(cache, claim.client, claim.cache_key, latest, cache.nbytes))
        if sum(kept.client == claim.client for kept in self._kept) > _MOST_CACHES:
            self._drop_oldest(claim.client)
        while self.nbytes > self._budget:
            sizes = Counter[Hashable]()
            for kept in self._kept:
                sizes[kept.client] += kept.nbytes
            self._drop_oldest(sizes.most_common(1)[0][0])

    def _drop_oldest(self, client: Hashable) -> None:
        self._kept.remove(next(kept for kept in self._kept if kept.client == client))
