"""A loaded model: the engine and the tokenizer behind `generate`, `stream` and `logits`."""

import os
from collections.abc import Sequence
from typing import Any, Self, overload

from nspeed.formats.model_file import Completion, ModelFile
from nspeed.formats.source import Floats
from nspeed.runtime.engine import Engine
from nspeed.runtime.generate import Greedy, Result, Stream, run_steps
from nspeed.runtime.hardware import thread_count
from nspeed.runtime.options import Options, parse_options
from nspeed.runtime.prompts import Prompt, as_batch, prompt_ids
from nspeed.runtime.tokenizer import Tokenizer

__all__ = ["Model", "Result"]


class Model:
    """Made by `nspeed.load`. Use it in a `with` block, or call `close`, to free its memory at a known time."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        context_length: int | None = None,
        prompt_chunk: int | None = None,
        memory_dtype: str = "auto",
        pin_threads: bool = False,
        numa: str = "off",
        complete: Completion | None = None,
    ) -> None:
        with ModelFile(path, complete) as file:
            self.path = file.path
            file.retile(thread_count(threads))
            self.engine = Engine(
                file,
                threads=threads,
                context_length=context_length,
                prompt_chunk=prompt_chunk,
                memory_dtype=memory_dtype,
                pin_threads=pin_threads,
                numa=numa,
            )
            self.tokenizer = Tokenizer(file.metadata)

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Result | list[Result]:
        """Continue text or token ids, or answer a list of messages. A list of prompts runs as one batch.

        The options are `max_new_tokens` (256; -1 goes on until the end), `stop_strings` and `eos_token_id`.
        """
        checked, batch = parse_options(options), as_batch(prompt)
        jobs = [self._job(one, checked) for one in batch or [prompt]]
        for _ in run_steps(self.engine, jobs):
            pass
        return [job.result() for job in jobs] if batch else jobs[0].result()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `generate` for one prompt, but gives the text piece by piece."""
        return Stream(self.engine, self._job(prompt, parse_options(options)))

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The logits after each token, as float32 [tokens, vocabulary]."""
        ids = self.engine.checked(token_ids)
        sequence = self.engine.new_sequence()
        try:
            return self.engine.extend(sequence, ids, logits=len(ids))
        finally:
            sequence.release()

    def _job(self, prompt: object, options: Options) -> Greedy:
        ids = self.engine.checked(prompt_ids(prompt, self.tokenizer))
        return Greedy(ids, options, self.tokenizer, self.engine.context_length)

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
