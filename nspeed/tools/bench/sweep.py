"""What ns-bench is asked to measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nspeed.errors import OptionError

Tick: TypeAlias = Callable[[], None]  # Called after each run.


@dataclass(frozen=True)
class Sweep:
    """Every combination of the lists is measured. A count of 0 prompt or new tokens skips that half."""

    prompt_tokens: Sequence[int] = (512,)
    new_tokens: Sequence[int] = (64,)
    depths: Sequence[int] = (0,)
    batch_sizes: Sequence[int] = (1,)
    threads: Sequence[int] = ()
    iterations: int = 3
    warmups: int = 1
    profile: bool = False
    beams: Sequence[int] = (1,)
    memory_dtype: str = "auto"
    pin_threads: bool = False
    numa: str = "off"
    images: Sequence[Any] = ()
    image_size: int | None = None
    audio: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.image_size is not None and not self.images:
            raise OptionError("--image_size applies only with --image. Leave it out.")
        if not any(self.prompt_tokens) and not any(self.new_tokens):
            raise OptionError("With no prompt tokens and no new tokens there is nothing to measure. Raise -p or -n.")

    @property
    def runs_per_engine(self) -> int:
        halves = len(set(self.prompt_tokens) - {0}) + len(self.beams) * len(set(self.new_tokens) - {0})
        return len(self.depths) * len(self.batch_sizes) * halves * (self.warmups + self.iterations)
