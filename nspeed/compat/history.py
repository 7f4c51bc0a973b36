"""What one row of a batch has seen since the last reset."""

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.options import WHOLE_PROMPT


class History:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.first_length = 0
        self._cached: CachedSequence | None = None  # Holds the first of `ids`.

    def followed_by(self, new: list[int], engine: BaseEngine, keep: int) -> list[int]:
        """The ids and then the new ones. If those overflow the context, the oldest past the first `keep` go."""
        context = engine.context_length
        new = engine.checked(new)
        if len(self.ids) + len(new) <= context:
            return self.ids + new
        keep = min(len(self.ids), self.first_length if keep == WHOLE_PROMPT else keep)
        if keep >= context:
            raise OptionError(f"n_keep leaves no room in a context of {context} tokens. Lower it, or raise ctx_size.")
        if keep + len(new) > context:
            raise InputError(f"{len(new)} new tokens and the {keep} of n_keep do not fit in a ctx_size of {context}.")
        # What is left has to be read anew. Freeing half of the room makes that rare.
        recent = min((context - keep - len(new)) // 2, len(self.ids) - keep)
        return self.ids[:keep] + self.ids[len(self.ids) - recent :] + new

    def become(self, ids: list[int]) -> None:
        if ids[: len(self.ids)] != self.ids:
            self.release()
        self.first_length = self.first_length or len(ids)
        self.ids = ids

    def logits(self, ids: list[int], engine: BaseEngine, count: int) -> Floats:
        """Take on ids from `followed_by`, and give the logits of the last `count`."""
        self.become(ids)
        if self._cached is None or self._cached.length > len(ids) - count:
            self.release()
            self._cached = engine.new_sequence()
        return engine.extend(self._cached, ids[self._cached.length :], count)

    def release(self) -> None:
        """Free the cache, and keep the ids."""
        if self._cached is not None:
            self._cached.release()
        self._cached = None
