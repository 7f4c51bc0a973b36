"""Calls transformers' streamers, stopping criteria and logits processors, which take batches of tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nspeed.compat.tensors import tensor
from nspeed.formats.source import Floats
from nspeed.runtime.model import Model
from nspeed.runtime.results import Result


@dataclass(frozen=True)
class Hooks:
    streamer: Any
    stopping_criteria: Callable[[Any, Any], Any] | None
    logits_processor: Callable[[Any, Any], Any] | None

    def generate(
        self, model: Model, prompts: list[list[int]], shown: list[list[int]], options: Mapping[str, Any]
    ) -> list[Result]:
        """`shown` is what each returned row starts with. As in neural-speed, the hooks see that and the new ids."""
        if self.streamer is None and not self.stopping_criteria and not self.logits_processor:
            return model.generate(prompts, **options)
        # A hook is not told which row of a batch it is called for, so the rows take turns.
        return [self._follow(model, prompt, start, options) for prompt, start in zip(prompts, shown, strict=True)]

    def _follow(self, model: Model, prompt: list[int], shown: list[int], options: Mapping[str, Any]) -> Result:
        streamed = 0

        def stream(new: list[int]) -> None:
            nonlocal streamed
            for token in new[streamed:] if self.streamer is not None else []:
                self.streamer.put(tensor([[token]]))
            streamed = len(new)

        def after_token(ids: list[int], scores: Floats) -> bool:
            new = ids[len(prompt) :]
            stream(new)
            criteria = _each(self.stopping_criteria)
            return any(np.any(np.asarray(stops(tensor([shown + new]), tensor(scores[None])))) for stops in criteria)

        def process(ids: list[int], scores: Floats) -> Floats:
            batch = tensor(scores[None])
            for processor in _each(self.logits_processor):
                batch = processor(tensor([ids]), batch)
            return np.asarray(batch[0], np.float32)

        hooks: dict[str, Any] = {"stopping_criteria": after_token}
        if self.logits_processor:
            hooks["logits_processor"] = process
        try:
            with model.stream(prompt, **options, **hooks) as pieces:
                # With skip_prompt, a streamer drops what it gets first, which must not be the reply's first token.
                if self.streamer is not None and (shown or getattr(self.streamer, "skip_prompt", False)):
                    self.streamer.put(tensor([shown or prompt]))
                for _ in pieces:
                    pass
            assert pieces.result is not None
            stream(pieces.result.token_ids)  # No criterion is asked about an EOS.
            return pieces.result
        finally:
            if self.streamer is not None:
                self.streamer.end()  # Another thread may be waiting on it.


def _each(hooks: Any) -> list[Any]:
    """transformers' lists can be called as one, and a plain list cannot."""
    return [] if not hooks else [hooks] if callable(hooks) else list(hooks)
