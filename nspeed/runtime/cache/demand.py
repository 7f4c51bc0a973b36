"""What a step takes from the cache. Pages, sliding-window pages, states and logs each have a free list of their own."""

from dataclasses import dataclass
from typing import Any

from nspeed.runtime.cache.kv_cache import PagePool
from nspeed.runtime.cache.recurrent_state import StatePool


@dataclass
class Demand:
    page_pool: PagePool[Any]
    state_pool: StatePool | None
    pages: int = 0
    window_pages: int = 0
    states: int = 0
    logs: int = 0

    @property
    def nbytes(self) -> int:
        states = self.state_pool.bytes_of(self.states, self.logs) if self.state_pool else 0
        return self.page_pool.bytes_of(self.pages, self.window_pages) + states

    @property
    def bytes_to_make(self) -> int:
        """The part of that which the free lists do not cover."""
        states = self.state_pool.bytes_to_make(self.states, self.logs) if self.state_pool else 0
        return self.page_pool.bytes_to_make(self.pages, self.window_pages) + states

    def remove_surplus(self) -> bool:
        """Give back to the system what is free and not wanted, since it serves no other kind. Tell if there was any."""
        pools = [pool for pool in (self.page_pool, self.state_pool) if pool]
        with self.page_pool.lock:
            before = sum(pool.bytes_made for pool in pools)
            self.page_pool.remove_spare(self.pages, self.window_pages)
            if self.state_pool:
                self.state_pool.remove_spare(self.states, self.logs)
            return sum(pool.bytes_made for pool in pools) < before
