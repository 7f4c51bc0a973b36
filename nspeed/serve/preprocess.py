"""Checks a request against the model, and makes a job for each of its choices. Nothing here runs the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from llguidance import LLTokenizer

from nspeed import ir
from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.runtime.chat.tools import ToolError
from nspeed.runtime.generate import Generation, GenerationContext, PreparedChat, prompt_ids
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import GivenMedia
from nspeed.runtime.options import UNTIL_THE_END
from nspeed.runtime.scheduler_thread import ServedJob
from nspeed.serve.choices import Choice
from nspeed.serve.errors import TOO_LONG, ApiError
from nspeed.serve.logprobs import Scored, scoring
from nspeed.serve.request import TextRequest
from nspeed.serve.sampling import biases, choice_seed, generation_options, penalties, self_contained
from nspeed.utils.validation import token_list

_CHARACTERS_PER_TOKEN = 16  # Usual texts have 3 or 4, so one that fits is seldom encoded twice.
_LEAST_PART = 1 << 16
_MOST_COUNTED = 1 << 19  # A client counts tokens to learn whether they fit, so they may well be more than the context.


class Preprocessor:
    """Safe to call from several threads."""

    def __init__(self, model: Model, cache_tokens: int, chat_defaults: Mapping[str, Any], draft: Any = "auto") -> None:
        """`chat_defaults` are options of `generate` for the chats that do not set them."""
        self.model, self._engine, self._chat_defaults = model, model.engine, chat_defaults
        self._draft = draft
        if self._engine.output == ir.LOGITS and not model.speech:
            model.generator.speculation(draft)  # One that cannot work is refused now, and not with each request.
        elif not isinstance(draft, str):
            raise OptionError("A draft model serves only a model that continues text. Leave --draft out.")
        self.most_tokens = min(model.context_length, cache_tokens)

    @cached_property
    def _ll_tokenizer(self) -> LLTokenizer | None:
        try:
            return self.model.generator.grammars.indexed()
        except ModelFileError:
            return None

    def spell(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        if self._ll_tokenizer is None or token >= self._ll_tokenizer.eos_token:
            return self.model.tokenizer.decode([token]).encode()
        return self._ll_tokenizer.decode_bytes([token])

    def choices(self, request: TextRequest) -> list[Choice]:
        """Those of each prompt in turn."""
        with self._naming_params(request):
            context = self._context(request)
            if request.messages:
                chat = self._chat(request, context, self.most_tokens)
                return self._choices(request, context, chat.ids, multimodal=chat.multimodal, reply=chat.reply)
            return [one for prompt in request.prompts for one in self._choices(request, context, self._ids(prompt))]

    def count_tokens(self, request: TextRequest) -> int:
        with self._naming_params(request):
            return len(self._chat(request, self._context(request), max(self.most_tokens, _MOST_COUNTED)).ids)

    def _context(self, request: TextRequest) -> GenerationContext:
        if self.model.speech:
            raise ApiError("This model transcribes speech. Use /v1/audio/transcriptions, or another model.", "model")
        try:
            self._engine.require(ir.LOGITS)
        except InputError as error:
            raise ApiError(str(error), "model") from None
        options = generation_options(request.sampling) | dict(request.options)
        options |= {"logits_processor": biases(request.sampling, self.model.vocab_size)}
        if options.get("json_schema") is not None:
            if self._ll_tokenizer is None:
                param = request.schema_param
                raise ApiError(f"{param} is not supported: llguidance cannot read this model's tokenizer.", param)
            options["json_schema"] = self_contained(options["json_schema"], request.schema_param)
        if request.messages:
            for name, default in self._chat_defaults.items():
                own = options.get(name)
                options[name] = default if own is None else default | own if isinstance(own, dict) else own
        context = self.model.generator.prepare(options | {"max_new_tokens": UNTIL_THE_END, "draft": self._draft})
        return replace(context, prefixes=context.prefixes.salted(request.sampling.salt()))

    def _chat(self, request: TextRequest, context: GenerationContext, most_tokens: int) -> PreparedChat:
        if self.model.tokenizer.chat_template is None and "chat_template" not in self._chat_defaults:
            message = (
                f"This model has no chat template, so it takes no {request.prompt_param}. Use /v1/completions, or "
                "for a chat model whose file lacks it, start the server with --tokenizer and the original's hub id."
            )
            raise ApiError(message, request.prompt_param)
        check = partial(self._refuse_if_far_too_long, most_tokens=most_tokens, param=request.prompt_param)
        media = GivenMedia(salt=request.sampling.salt())
        return self.model.generator.chat(context, list(request.messages), check, media)

    def _ids(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_if_far_too_long(prompt, self.most_tokens, "prompt")
        return token_list(prompt_ids(prompt, self.model.tokenizer), self.model.vocab_size)

    def _refuse_if_far_too_long(self, text: str, most_tokens: int, param: str) -> None:
        """Encode only the start of a huge text, so that refusing it is cheap."""
        length = max(_LEAST_PART, _CHARACTERS_PER_TOKEN * most_tokens)
        while length < len(text):
            # What follows can change only the last few tokens of a part.
            if (tokens := len(self.model.tokenizer.encode(text[:length], False))) > 2 * most_tokens:
                raise ApiError(
                    f"This server's maximum context length is {self.most_tokens} tokens. The prompt has {tokens} in "
                    f"the first {length} of its {len(text)} characters. Reduce {param}.",
                    param,
                    code=TOO_LONG,
                )
            length *= 4

    def _most_new_tokens(self, request: TextRequest, ids: list[int]) -> int:
        """Agents ask for tens of thousands whatever the context, so `max_tokens` is only a ceiling."""
        engine, total, asked, least = self._engine, self.most_tokens, request.max_tokens, request.sampling.min_tokens
        if not ids:
            raise ApiError(f"{request.prompt_param} holds no tokens.", request.prompt_param)
        if asked is not None and least > asked:
            raise ApiError("min_tokens is more than the most tokens of the reply.", "min_tokens")
        length, needed = len(ids) - engine.leading(ids), max(least, int(asked != 0))
        room = total - (1 if engine.encoder else length)
        if length > total or needed > room:
            # Agents look for the words "maximum context length is" to know when to shorten their history.
            cause = "" if total == engine.context_length else ", which is all that the server's cache holds"
            at_fault = request.prompt_param if length >= total else "min_tokens"
            raise ApiError(
                f"This model's maximum context length is {total} tokens{cause}. The prompt has {length}, and the "
                f"reply needs room for {needed}. Reduce {at_fault}.",
                at_fault,
                code=TOO_LONG,
            )
        return room if asked is None else min(asked, room)

    def _choices(self, request: TextRequest, context: GenerationContext, ids: list[int], **chat: Any) -> list[Choice]:
        """Each is a sequence of its own, so that it can stream, end and be preempted by itself."""
        most, sampling, count = self._most_new_tokens(request, ids), request.sampling, request.top_logprobs
        ids = self._engine.checked(ids)
        if self._engine.leading(ids) and not chat.get("multimodal"):
            raise ApiError("The prompt begins with the token for an image, and has no image.", request.prompt_param)
        # An encoder-decoder's logits processors see the decoder's ids, and not the prompt.
        shown = 1 if self._engine.encoder else len(ids) - self._engine.leading(ids)
        processors = (*context.options.logits_processor, *penalties(sampling, shown))
        if count is not None:
            self.spell(0)  # Indexing the vocabulary takes a moment, which must not be the event loop's.
        choices: list[Choice] = []
        for number in range(request.n):
            options = replace(
                context.options, max_new_tokens=most, seed=choice_seed(sampling, number), logits_processor=processors
            )
            generation = Generation(replace(context, options=options), ids, **chat)
            scored: list[Scored] = []
            wrapped = None if count is None else scoring(generation, count, options.prompt_logprobs, scored)
            job = ServedJob(generation, wrapped, after=choices[0].job if choices else None)
            choices.append(Choice(job, ids, None if count is None else scored))
        return choices

    @contextmanager
    def _naming_params(self, request: TextRequest) -> Iterator[None]:
        """The runtime's errors, with the field at fault by its name in the request's API."""
        try:
            yield
        except ToolError as error:
            raise ApiError(f"tools: {error}", "tools") from None
        except InputError as error:
            # The search for an mmproj file says where it looked, and clients are not told where the model is.
            message = str(error).replace(f" in {self.model.path.parent}.", " beside it.")
            raise ApiError(f"{request.prompt_param}: {message}", request.prompt_param) from None
        except OptionError as error:
            if "json_schema" not in str(error):
                raise
            raise ApiError(f"{request.schema_param}: {error}", request.schema_param) from None
