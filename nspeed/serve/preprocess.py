"""Checks a request against the model, and makes a job for each of its choices. Nothing here runs the model."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer

from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.runtime.generate import Generation, GenerationContext, prompt_ids
from nspeed.runtime.model import Model
from nspeed.runtime.options import UNTIL_THE_END, checked_value
from nspeed.runtime.scheduler_thread import ServedJob
from nspeed.serve.logprobs import Scored, scoring
from nspeed.serve.options import biases, choice_seed, generation_options, penalties, reply_schema
from nspeed.serve.prompts import ChatPromptBuilder, refuse_if_far_too_long
from nspeed.serve.protocol import ApiError, Body, ChatBody, CompletionBody
from nspeed.serve.tool_calls import ToolCallGrammar, ToolCallParser, call_grammar, offered
from nspeed.utils.validation import token_list

_COMPLETION_TOKENS = 16  # OpenAI's default.


@dataclass
class Choice:
    """One of the sequences that a request asks for, which OpenAI calls choices."""

    job: ServedJob
    prompt: list[int]
    tool_parser: ToolCallParser | None
    scored: list[Scored] | None  # The prompt's tokens come first, if it is echoed.
    prompt_text: str = field(default="", init=False)


class Preprocessor:
    """Safe to call from several threads."""

    def __init__(self, model: Model, cache_tokens: int) -> None:
        self._model, self._engine = model, model.engine
        self.most_tokens = min(model.context_length, cache_tokens)
        self._grammars = model.generator.grammars
        self._chat_prompts = ChatPromptBuilder(model.tokenizer, self.most_tokens)

    @cached_property
    def _ll_tokenizer(self) -> LLTokenizer | None:
        try:
            return self._grammars.indexed()
        except ModelFileError:
            return None

    def spell(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        if self._ll_tokenizer is None or token >= self._ll_tokenizer.eos_token:
            return self._model.tokenizer.decode([token]).encode()
        return self._ll_tokenizer.decode_bytes([token])

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.best_of not in (None, body.n):
            raise ApiError("best_of is not supported, unless it equals n. Leave it out.", "best_of")
        scores_prompt = body.echo and body.logprobs is not None
        if scores_prompt and not self._engine.scores_text:
            raise ApiError("This model reads a prompt in both directions, so echo has no logprobs.", "echo")
        context = self._constrained(
            self._context(body, prompt_logprobs=scores_prompt), reply_schema(body.response_format)
        )
        choices: list[Choice] = []
        for prompt in body.prompt:
            if isinstance(prompt, str):
                refuse_if_far_too_long(prompt, self._model.tokenizer, self.most_tokens, "prompt")
            try:
                ids = token_list(prompt_ids(prompt, self._model.tokenizer), self._model.vocab_size)
            except InputError as error:
                raise ApiError(f"prompt: {error}", "prompt") from None
            most = self._most_tokens(body, len(ids), "prompt", "max_tokens", body.max_tokens)
            most = most if body.max_tokens is not None else min(most, max(_COMPLETION_TOKENS, body.min_tokens))
            text = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(ids)
            for choice in self._choices(body, context, ids, most, body.logprobs):
                choice.prompt_text = text
                choices.append(choice)
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        if self._model.tokenizer.chat_template is None:
            raise ApiError("This model has no chat template, so it takes no messages. Use /v1/completions.", "messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if body.max_tokens not in (None, getattr(body, limit)):
            raise ApiError("max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
        schema, with_tools = reply_schema(body.response_format), bool(offered(body))
        form = self._chat_prompts.call_format(with_tools, beside_json=with_tools and schema is not None)
        ids = self._chat_prompts.prompt(body.messages, [tool.function for tool in body.tools if with_tools], form)
        most = self._most_tokens(body, len(ids), "messages", limit, getattr(body, limit))
        context, grammar = self._constrained(self._context(body), schema), None
        if with_tools:
            self._need_grammars("tools")
            grammar = call_grammar(body, form, schema, self._grammars, context.options.eos_token_id)
            context = replace(context, constraint=None)
        return self._choices(body, context, ids, most, body.top_logprobs if body.logprobs else None, grammar)

    def _context(self, body: Body, **options: Any) -> GenerationContext:
        options |= {"logits_processor": biases(body, self._model.vocab_size), "max_new_tokens": UNTIL_THE_END}
        context = self._model.generator.prepare(generation_options(body) | options)
        return replace(context, prefixes=context.prefixes.salted(body.salt()))

    def _constrained(self, context: GenerationContext, schema: dict[str, Any] | None) -> GenerationContext:
        if schema is None:
            return context
        self._need_grammars("response_format")
        try:
            options = replace(context.options, json_schema=checked_value("json_schema", schema))
            return replace(context, constraint=self._grammars.compile(options))
        except OptionError as error:
            raise ApiError(f"response_format: {error}", "response_format") from None

    def _need_grammars(self, param: str) -> None:
        if self._ll_tokenizer is None:
            raise ApiError(f"{param} is not supported with this model: llguidance cannot read its tokenizer.", param)

    def _most_tokens(self, body: Body, length: int, prompt: str, limit: str, asked: int | None) -> int:
        """The tokens to generate at most. `prompt` and `limit` name the parameters."""
        engine, total = self._engine, self.most_tokens
        if not length:
            raise ApiError(f"{prompt} holds no tokens.", prompt)
        room = total - (1 if engine.encoder else length)
        wanted = max(1, body.min_tokens) if asked is None else asked
        if length > total or wanted > room:
            holder = "model's maximum context length" if total == engine.context_length else "server's cache limit"
            at_fault = prompt if length >= total else "min_tokens" if asked is None else limit
            raise ApiError(
                f"This {holder} is {total} tokens. The prompt has {length}, and the reply needs room for {wanted}. "
                f"Reduce {at_fault}.",
                at_fault,
                code="context_length_exceeded",
            )
        if body.min_tokens > wanted:
            raise ApiError(f"min_tokens is more than {limit}.", "min_tokens")
        return room if asked is None else asked

    def _choices(
        self,
        body: Body,
        context: GenerationContext,
        ids: list[int],
        most: int,
        top_logprobs: int | None,
        grammar: ToolCallGrammar | None = None,
    ) -> list[Choice]:
        """Each is a sequence of its own, so that it can stream, end and be preempted by itself."""
        ids = self._engine.checked(ids)
        if self._engine.leading(ids):
            raise ApiError("The prompt begins with the token for an image, and this server takes only text.")
        # An encoder-decoder's logits processors see the decoder's ids, and not the prompt.
        decoder_ids = [self._engine.encoder.start_token] if self._engine.encoder else ids
        processors = (*context.options.logits_processor, *penalties(body, len(decoder_ids)))
        if top_logprobs is not None:
            self.spell(0)  # Indexing the vocabulary takes a moment, which must not be the event loop's.
        choices: list[Choice] = []
        for number in range(body.n):
            options = replace(
                context.options, max_new_tokens=most, seed=choice_seed(body, number), logits_processor=processors
            )
            tool_parser = None
            if grammar:
                tool_parser = ToolCallParser(
                    grammar, self._grammars.indexed(), context.tokenizer, decoder_ids, options.stop_strings
                )
                hooks = (*processors, tool_parser.restrict)
                options = replace(
                    options, logits_processor=hooks, stopping_criteria=(tool_parser.after_token,), stop_strings=()
                )
            generation = Generation(replace(context, options=options), ids)
            scored: list[Scored] = []
            wrapped = (
                None if top_logprobs is None else scoring(generation, top_logprobs, options.prompt_logprobs, scored)
            )
            job = ServedJob(generation, wrapped, after=choices[0].job if choices else None)
            choices.append(Choice(job, ids, tool_parser, None if top_logprobs is None else scored))
        return choices
