"""A loaded model: an engine, a tokenizer, and the tasks that it can do with them."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack, overload

from nspeed import ir
from nspeed.errors import InputError
from nspeed.formats.model_file import Completion, ModelFile
from nspeed.formats.source import Floats, Metadata
from nspeed.runtime.engine import RAN_OUT, BaseEngine, Engine
from nspeed.runtime.generate import Prompt, TextGenerator
from nspeed.runtime.multimodal.options import MediaOptions, is_list
from nspeed.runtime.options import GenerationOptions
from nspeed.runtime.results import Result, Stream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import refuses_unknown_options, when_out_of_memory

if TYPE_CHECKING:
    from nspeed.media.audio import Audio
    from nspeed.runtime.asynchronous import AsyncStream
    from nspeed.runtime.retrieval.retriever import Retriever
    from nspeed.runtime.whisper.settings import SpeechSettings
    from nspeed.runtime.whisper.transcript import Segment, Transcript


class GenerationTask(Protocol):
    """Writes text: `TextGenerator` from a prompt, and Whisper's `Transcriber` from audio."""

    def generate(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Result | list[Result]: ...
    def stream(self, prompt: object, embeddings: object, options: Mapping[str, Any]) -> Stream: ...
    def logits(self, token_ids: Sequence[int], decoder_input_ids: Sequence[int] | None, audio: Any) -> Floats: ...


class TranscriptionTask(Protocol):
    """Turns a recording into timed segments."""

    settings: "SpeechSettings"

    def transcribe(
        self, prompt: object, options: Mapping[str, Any], each_segment: "Callable[[Segment], None] | None"
    ) -> "Transcript": ...


def _tasks(generator: TextGenerator, metadata: Metadata) -> tuple[GenerationTask, TranscriptionTask | None]:
    """What a model can do follows from its graph: an encoder that takes features in place of tokens hears speech."""
    encoder = generator.scheduler.engine.encoder
    if not (encoder and encoder.feature_width):
        return generator, None
    from nspeed.runtime.whisper.transcription import Transcriber  # Only a speech model pays for the import.

    transcriber = Transcriber(generator, metadata)
    return transcriber, transcriber


def _retriever(generator: TextGenerator, tokenizer: Tokenizer, metadata: Metadata) -> "Retriever | None":
    engine = generator.scheduler.engine
    if engine.output == ir.LOGITS:
        return None
    from nspeed.runtime.retrieval.retriever import Retriever  # Only an embedder or a reranker pays for the import.

    assert isinstance(engine, Engine)
    return Retriever(engine, generator.scheduler, tokenizer, metadata)


class Model:
    """Made by `nspeed.load`. Use it in a `with` block, or call `close`, to free its memory at a known time.

    Several threads may call it at once, and their calls then share steps.
    """

    def __init__(
        self, path: Path, engine: BaseEngine, tokenizer: Tokenizer, metadata: Metadata, prefix_cache: bool | int
    ) -> None:
        self.path, self.engine, self.tokenizer = path, engine, tokenizer
        self.generator = TextGenerator(engine, metadata, tokenizer, prefix_cache)
        self.media = self.generator.media
        self._writer, self.speech = _tasks(self.generator, metadata)
        self._retriever = _retriever(self.generator, tokenizer, metadata)

    @property
    def _task(self) -> GenerationTask:
        self.engine.require(ir.LOGITS)
        return self._writer

    def retriever(self, output: str) -> "Retriever":
        """The task of an embedder, for the output EMBEDDING, or that of a reranker, for SCORE."""
        self.engine.require(output)
        assert self._retriever
        return self._retriever

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        complete: Completion | None = None,
        prefix_cache: bool | int = True,
        allow_special_tokens: bool = False,
        **engine_options: Any,
    ) -> Self:
        """A model file on the native `Engine`. `complete` supplies the metadata that another tool's file lacks."""
        too_large = f"{path} is too large for memory: the system refused what loading it needs. Use a smaller file."
        with when_out_of_memory(too_large), ModelFile(path, complete) as file:
            # The tokenizer comes first, so that the chat template's worker starts while the weights load.
            tokenizer = Tokenizer(file.metadata, allow_special_tokens=allow_special_tokens)
            return cls(file.path, Engine(file, **engine_options), tokenizer, file.metadata, prefix_cache)

    @property
    def context_length(self) -> int:
        return self.engine.context_length

    @property
    def vocab_size(self) -> int:
        return self.engine.vocab_size

    # A str is also a sequence of str, and the first overload wins.
    @overload
    def generate(self, prompt: Prompt | None, **options: Unpack[MediaOptions]) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[MediaOptions]) -> list[Result]: ...
    @overload
    def generate(self, *, inputs_embeds: Floats | None = None, **options: Unpack[MediaOptions]) -> Result: ...
    @overload
    def generate(self, *, inputs_embeds: Sequence[Floats], **options: Unpack[MediaOptions]) -> list[Result]: ...
    @when_out_of_memory(RAN_OUT)
    def generate(
        self, prompt: object = None, *, inputs_embeds: object = None, **options: Unpack[MediaOptions]
    ) -> Result | list[Result]:
        """Continue text, token ids or embeddings, or answer a list of messages. A list of prompts runs as one batch.

        Decoding is greedy unless the options, which have transformers' names and meanings, ask otherwise.
        `images` are paths, URLs, bytes, PIL images or arrays. For a batch, give one entry for each prompt.
        A speech model takes `audio`, as `transcribe` does, or a list of such. It gives a transcript for each.
        """
        return self._task.generate(prompt, inputs_embeds, options)

    @when_out_of_memory(RAN_OUT)
    def stream(
        self, prompt: Prompt | None = None, *, inputs_embeds: Floats | None = None, **options: Unpack[MediaOptions]
    ) -> Stream:
        """Like `generate` for one prompt, but gives the text piece by piece."""
        return self._task.stream(prompt, inputs_embeds, options)

    @overload
    async def agenerate(self, prompt: Prompt | None, **options: Unpack[MediaOptions]) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    async def agenerate(self, prompt: Sequence[Prompt], **options: Unpack[MediaOptions]) -> list[Result]: ...
    @overload
    async def agenerate(self, *, inputs_embeds: Any = None, **options: Unpack[MediaOptions]) -> Any: ...
    async def agenerate(self, prompt: Any = None, *, inputs_embeds: Any = None, **options: Any) -> Any:
        """`generate` for asyncio. Cancelling it stops the work after the step under way."""
        from nspeed.runtime.asynchronous import run_steps  # Only its callers pay for importing asyncio.

        self.engine.require(ir.LOGITS)

        def transcripts() -> Generator[None, None, Result | list[Result]]:
            audio: Any = options.get("audio")
            results = []
            is_several = is_list(audio) and len(audio)
            for one in audio if is_several else [audio]:
                with self._task.stream(prompt, inputs_embeds, options | {"audio": one}) as stream:
                    results.append((yield from stream.steps))
            return results if is_several else results[0]

        with when_out_of_memory(RAN_OUT):
            return await run_steps(
                transcripts if self.speech else lambda: self.generator.steps(prompt, inputs_embeds, options)
            )

    def astream(
        self, prompt: Prompt | None = None, *, inputs_embeds: Floats | None = None, **options: Unpack[MediaOptions]
    ) -> "AsyncStream":
        """`stream` for `async for`. A fault in the prompt or the options is raised for the first piece."""
        from nspeed.runtime.asynchronous import AsyncStream

        return AsyncStream(lambda: self.stream(prompt, inputs_embeds=inputs_embeds, **options))

    @when_out_of_memory(RAN_OUT)
    def transcribe(
        self,
        audio: "Audio",
        prompt: str | None = None,
        *,
        each_segment: "Callable[[Segment], None] | None" = None,
        **options: Unpack[GenerationOptions],
    ) -> "Transcript":
        """The timed segments of a recording: a path, a file's bytes, an open file, or (samples, rate).

        `prompt` is text to take as said before, such as rare names. `each_segment` gets each as soon as it is final.
        """
        if not self.speech:
            raise InputError("This model is not a speech model, so it cannot transcribe. Use one such as Whisper.")
        return self.speech.transcribe(prompt, {**options, "audio": audio}, each_segment)

    @when_out_of_memory(RAN_OUT)
    @refuses_unknown_options
    def embed(
        self,
        texts: str | Iterable[str] | Iterable[Sequence[int]],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        *,
        truncate: bool = False,
    ) -> Floats:
        """An embedder's vectors, as float32 [texts, width]. One string gives one vector. A text may be token ids.

        `prompt_name` names one of the model's prompts, such as "query". `dimensions` keeps only that many columns.
        A text that is too long is an error, unless `truncate` lets it be cut off.
        """
        return self.retriever(ir.EMBEDDING).embed(texts, prompt_name, dimensions, truncate)

    @when_out_of_memory(RAN_OUT)
    @refuses_unknown_options
    def rerank(
        self, query: str, documents: Iterable[str], prompt_name: str | None = None, *, truncate: bool = False
    ) -> Floats:
        """A reranker's raw score for each document, in the given order. A higher one answers the query better."""
        return self.retriever(ir.SCORE).rerank(query, documents, prompt_name, truncate)

    def logits(
        self, token_ids: Sequence[int], *, decoder_input_ids: Sequence[int] | None = None, audio: "Audio | None" = None
    ) -> Floats:
        """The logits after each token, as float32 [tokens, vocabulary].

        An encoder-decoder reads `token_ids`, and gives the logits after each of `decoder_input_ids`. A speech model
        hears the first window of `audio`, and `token_ids` are its decoder's.
        """
        return self._task.logits(token_ids, decoder_input_ids, audio)

    def reset_cache(self) -> None:
        """Drop the kept prefixes, so that the next prompt is run from its start. Calls under way go on."""
        self.generator.prefixes.clear()
        self.media.recent.clear()

    def close(self) -> None:
        """Free the weights and the cache, and end the threads. A call under way raises at its next step."""
        self.engine.close()
        self.reset_cache()
        self.generator.grammars.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
