"""The options of one call of `generate`. They have transformers' names and meanings.

To add one, declare it in `Options` and list it in `GenerationOptions`. If it has help, ns-run gets a flag for it.
"""

import difflib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from nspeed.errors import OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.chat.reasoning import EFFORTS
from nspeed.runtime.chat.tools import Tool, ToolChoice, callable_tools, checked_choice, checked_tools
from nspeed.utils.validation import Number, WholeNumber, choose, declarations, option, whole_number

UNTIL_THE_END = -1
WHOLE_PROMPT = -1
DRAFT_MODES = ("auto", "off", "lookup")
TASKS = ("transcribe", "translate")
# A model's generation config may turn these on, and nspeed lacks them.
UNSUPPORTED_SETTINGS = ("guidance_scale", "watermarking_config", "token_healing")
# JSON has to repeat its punctuation and the prompt's keys, and is of no use if it is cut.
NGRAM_BANS = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
AGAINST_GRAMMARS = (*NGRAM_BANS, "stop_strings")

# In each pair, the first takes precedence, and a caller who gives either has replaced both.
_LENGTH_PAIRS = (("max_new_tokens", "max_length"), ("min_new_tokens", "min_length"))
_SAMPLING_TOP_K = 50  # As in transformers.
_CONTRASTIVE_TOP_K = 4  # Each candidate is run, and the method's paper finds a handful enough.
_MOST_SEQUENCES = 1024

_COUNT = WholeNumber(0)
_SEQUENCES = WholeNumber(1, _MOST_SEQUENCES)
_FRACTION = Number(0, 1)
_FACTOR = Number(1e-6, 1e6)

# Each takes the ids so far, the prompt's included, and the row of logits for the next token or the one just chosen.
LogitsProcessor: TypeAlias = Callable[[list[int], Floats], ArrayLike | None]
StoppingCriterion: TypeAlias = Callable[[list[int], Floats], object]
DraftMode: TypeAlias = Literal["auto", "off", "lookup"]


class LoadedModel(Protocol):
    """A model from `nspeed.load`, as the draft model of speculative decoding."""

    def generate(self, *args: Any, **kwargs: Any) -> Any: ...


class GenerationOptions(TypedDict, total=False):
    """The keyword arguments of `Model.generate` and `Model.stream`. None leaves an option at its default.

    This only tells type checkers what a caller may pass. `Options` declares each option.
    """

    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    stop_strings: str | Sequence[str] | None
    stop_token_ids: Sequence[Sequence[int]] | None
    eos_token_id: int | Sequence[int] | None
    stopping_criteria: StoppingCriterion | Sequence[StoppingCriterion] | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    num_return_sequences: int | None
    penalty_alpha: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    encoder_repetition_penalty: float | None
    encoder_no_repeat_ngram_size: int | None
    sequence_bias: Mapping[tuple[int, ...], float] | Sequence[Sequence[Any]] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    forced_bos_token_id: int | Sequence[int] | None
    forced_eos_token_id: int | Sequence[int] | None
    exponential_decay_length_penalty: Sequence[float] | None
    renormalize_logits: bool | None
    ignore_generation_config: bool | str | Sequence[str] | None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None
    json_schema: Mapping[str, Any] | str | type | None
    strict: bool | None
    regex: str | None
    skip_special_tokens: bool | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    continue_final_message: bool | None
    logprobs: bool | None
    prompt_logprobs: bool | None
    keep: int | None
    draft: DraftMode | LoadedModel | None
    batch_size: int | None
    language: str | None
    task: Literal["transcribe", "translate"] | None
    return_timestamps: bool | None


def _several(value: Any) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _flag(name: str, value: Any, others: str = "") -> bool:
    if not isinstance(value, bool | np.bool_):
        raise OptionError(f"{name} cannot be {value!r}. Use True or False{others}.")
    return bool(value)


def _flag_or_never(name: str, value: Any) -> Any:
    return value if value == "never" else _flag(name, value, ', or "never"')


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} takes text that is not empty, not {value!r:.60}.")
    return value


def _texts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(_text(name, one) for one in _several(value))


def _ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(whole_number(name, one, 0) for one in _several(value))


def _id_sequences(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    # A flat list could mean one sequence or several single tokens.
    if not all(isinstance(one, Iterable) and _several(one) for one in _several(value)):
        raise OptionError(f"{name} must be a list of lists of token ids, none empty, such as [[13], [198, 198]].")
    return tuple(_ids(name, one) for one in _several(value))


def _biases(name: str, value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    pairs = [_several(pair) for pair in _several(value.items() if isinstance(value, Mapping) else value)]
    if not all(len(pair) == 2 for pair in pairs):
        raise OptionError(f"{name} must be a list of pairs of token ids and a number, such as [[[13, 198], -2.5]].")
    amounts = (-math.inf if amount == -math.inf else Number(-1e30)(name, amount) for _, amount in pairs)
    return tuple(zip(_id_sequences(name, [ids for ids, _ in pairs]), amounts, strict=True))


def _decay(name: str, value: Any) -> tuple[int, float] | tuple[()]:
    if not (pair := _several(value)):
        return ()
    if len(pair) != 2:
        raise OptionError(f"{name} must be a count of new tokens and a factor, such as (15, 1.2).")
    return whole_number(name, pair[0], 0), _FACTOR(name, pair[1])


def _setting_names(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        return MODEL_SETTINGS if value else ()
    names = _several(value)
    for one in names:
        if not isinstance(one, str) or one not in ("all", *MODEL_SETTINGS):
            raise OptionError(f"{name} cannot name {one!r:.60}. Use all, or some of {', '.join(MODEL_SETTINGS)}.")
    return MODEL_SETTINGS if "all" in names else names


def _functions(name: str, value: Any) -> tuple[Any, ...]:
    functions = _several(value)
    if not all(map(callable, functions)):
        raise OptionError(f"{name} must be a function of (token ids, logits), or a list of such functions.")
    return functions


def _schema(name: str, value: Any) -> str:
    try:
        if isinstance(value, type) and hasattr(value, "model_json_schema"):  # A Pydantic class.
            value = value.model_json_schema()
        schema = json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is a {type(schema).__name__}")
        return json.dumps(dict(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} must be a JSON object, as a dict or as text: {error}.") from None


def _variables(name: str, value: Any) -> dict[str, Any]:
    variables: dict[str, Any] = json.loads(_schema(name, value))
    for key in ("messages", "tools", "add_generation_prompt", "role"):
        if key in variables:
            raise OptionError(f"{name} cannot set {key}, which the chat itself decides. Leave it out.")
    return variables


@dataclass(frozen=True)
class Options:
    """Checked options, with the defaults filled in."""

    # When to stop. max_length takes the place of max_new_tokens.
    max_new_tokens: int = option(
        256,
        WholeNumber(UNTIL_THE_END),
        "The most new tokens; -1 is until the end.",
        from_model=True,
    )
    max_length: int | None = option(None, WholeNumber(1), "The most tokens, the prompt's included.", from_model=True)
    min_new_tokens: int = option(0, _COUNT, "The fewest new tokens before an EOS.", from_model=True)
    min_length: int = option(0, _COUNT, "The fewest tokens before an EOS, the prompt's included.", from_model=True)
    stop_strings: tuple[str, ...] = option(
        (), _texts, "Stop before this text. May be repeated.", flags=["--stop"], metavar="TEXT", from_model=True
    )
    stop_token_ids: tuple[tuple[int, ...], ...] = option(
        (), _id_sequences, "Stop at this run of ids. May be repeated.", metavar="N,..."
    )
    eos_token_id: tuple[int, ...] = option(
        (), _ids, "The ids that end the text, in place of the model's own.", metavar="N,..."
    )
    stopping_criteria: tuple[StoppingCriterion, ...] = option((), _functions)
    keep: int | None = option(
        None, WholeNumber(WHOLE_PROMPT), "Go on past a full context, keeping its first N tokens; -1 keeps the prompt."
    )

    # Sampling, beam search and contrastive search.
    do_sample: bool = option(
        False, _flag, "Sample with the model's own settings. A temperature or a filter implies this."
    )
    temperature: float = option(
        1.0,
        Number(0),
        "Sample, the more freely the higher this is. 0 is greedy.  [default: greedy]",
        mode="sampling",
        from_model=True,
    )
    top_k: int = option(
        0,
        _COUNT,
        f"Sample from the N likeliest tokens; 0 is all.  [default: the model's, or {_SAMPLING_TOP_K}]",
        mode="sampling",
        from_model=True,
    )
    top_p: float = option(
        1.0,
        _FRACTION,
        "Sample from the fewest tokens that hold this much probability.  [default: the model's, or 1]",
        mode="sampling",
        from_model=True,
    )
    min_p: float = option(
        0.0,
        _FRACTION,
        "Sample from the tokens at least this likely, relative to the likeliest.  [default: the model's, or 0]",
        mode="sampling",
        from_model=True,
    )
    seed: int | None = option(
        None, _COUNT, "The seed for sampling.  [default: -1, a random one]", flags=["-s", "--seed"], mode="sampling"
    )
    num_beams: int = option(1, _SEQUENCES, "Beam search with N beams.")
    length_penalty: float = option(
        1.0,
        Number(-32, 32),
        "Divide a beam's score by its length to this power.  [default: the model's, or 1]",
        mode="beam",
        from_model=True,
    )
    early_stopping: bool | Literal["never"] = option(
        False, _flag_or_never, "End beam search as soon as N beams have ended.", mode="beam", from_model=True
    )
    num_return_sequences: int = option(1, _SEQUENCES, "Outputs per prompt, with --num_beams or sampling.")
    penalty_alpha: float = option(0.0, _FRACTION, "Contrastive search among --top_k candidates, with this weight.")

    # Logits processors and constraints.
    repetition_penalty: float = option(
        1.0,
        _FACTOR,
        "Above 1, discourage the tokens that have appeared.  [default: the model's, or 1]",
        flags=["--repetition_penalty", "--repeat_penalty"],
        from_model=True,
    )
    no_repeat_ngram_size: int = option(0, _COUNT, "Never repeat a run of N tokens.", from_model=True)
    encoder_repetition_penalty: float = option(1.0, _FACTOR, from_model=True)
    encoder_no_repeat_ngram_size: int = option(0, _COUNT, from_model=True)
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = option((), _biases, from_model=True)
    bad_words_ids: tuple[tuple[int, ...], ...] = option((), _id_sequences, from_model=True)
    suppress_tokens: tuple[int, ...] = option((), _ids, from_model=True)
    begin_suppress_tokens: tuple[int, ...] = option((), _ids, from_model=True)
    forced_bos_token_id: tuple[int, ...] = option((), _ids, from_model=True)
    forced_eos_token_id: tuple[int, ...] = option((), _ids, from_model=True)
    exponential_decay_length_penalty: tuple[int, float] | tuple[()] = option((), _decay, from_model=True)
    renormalize_logits: bool = option(False, _flag, from_model=True)
    ignore_generation_config: tuple[str, ...] = option(
        (),
        _setting_names,
        "Turn off the model's own settings, or one such as suppress_tokens. May be repeated.",
        metavar="all|NAME",
        choices=["all"],
    )
    logits_processor: tuple[LogitsProcessor, ...] = option((), _functions)
    json_schema: str | None = option(
        None,
        _schema,
        "Write only JSON that fits this schema: a file, or the JSON itself.",
        metavar="FILE",
        is_path=True,
    )
    regex: str | None = option(None, _text, "Write only text that matches this regular expression.", metavar="PATTERN")
    strict: bool = option(True, _flag)
    skip_special_tokens: bool = option(
        True,
        _flag,
        "Leave special tokens out of the text, or keep them.  [default: skip]",
        flags=["--skip_special_tokens/--keep_special_tokens"],
    )

    # For chats.
    tools: Sequence[Tool] = option(
        (), checked_tools, "Let the model call the tools in this JSON file.", metavar="FILE", is_path=True, mode="chat"
    )
    tool_choice: ToolChoice = option(  # noqa: RUF009
        ToolChoice("auto"),
        checked_choice,
        "Whether the model must call a tool, or which.  [default: auto]",
        metavar="auto|none|required|NAME",
        choices=["auto", "none", "required"],
        mode="chat",
    )
    allowed_tools: tuple[str, ...] | None = option(None, _texts, mode="chat")
    parallel_tool_calls: bool = option(True, _flag, mode="chat")
    reasoning_effort: str | None = option(
        None, partial(choose, choices=EFFORTS), "How much the model thinks first.", choices=EFFORTS, mode="chat"
    )
    thinking_budget: int | None = option(None, _COUNT, "End the model's thought after N tokens.", mode="chat")
    chat_template: str | None = option(
        None, _text, "A Jinja template in place of the model's own.", metavar="FILE", is_path=True, mode="chat"
    )
    chat_template_kwargs: dict[str, Any] | None = option(  # noqa: RUF009
        None, _variables, "Variables for the chat template, as a JSON object.", metavar="JSON", mode="chat"
    )
    continue_final_message: bool = option(
        False, _flag, "Go on with the chat's last message, which is the assistant's.", mode="chat"
    )

    # Speculative decoding. The model checks a draft model against itself.
    draft: DraftMode | LoadedModel = option(  # noqa: RUF009
        "auto",
        help="What guesses ahead: the best at hand, nothing, n-grams, or a small model.  [default: auto]",
        metavar="auto|off|lookup|MODEL",
        choices=DRAFT_MODES,
        is_path=True,
    )
    # Past this many, a step is bound by arithmetic, so more would add cache memory and no speed.
    batch_size: int = option(16, _SEQUENCES, "Prompts that run at a time.  [default: {default}]")
    logprobs: bool = option(False, _flag, "With --json or -o: the log-probability of each new token.")
    prompt_logprobs: bool = option(False, _flag, "With --json or -o: the log-probability of each token of the prompt.")

    language: str | None = option(
        None, _text, "What is spoken, such as de or german.  [default: detected]", metavar="NAME", mode="speech"
    )
    task: str | None = option(
        None,
        partial(choose, choices=TASKS),
        "Write what is spoken, or its English translation.",
        choices=TASKS,
        mode="speech",
    )
    return_timestamps: bool | None = option(
        None, _flag, "Give each segment's times.", flags=["--timestamps/--no_timestamps"], mode="speech"
    )


DECLARATIONS = declarations(Options)


def _of_mode(mode: str | None) -> tuple[str, ...]:
    return tuple(name for name, one in DECLARATIONS.items() if one.mode == mode)


SPEECH_OPTIONS, CHAT_OPTIONS = _of_mode("speech"), _of_mode("chat")
# The options whose defaults a model's generation config replaces.
MODEL_SETTINGS = UNSUPPORTED_SETTINGS + tuple(
    name for mode in ("sampling", "beam", None) for name in _of_mode(mode) if DECLARATIONS[name].from_model
)


def checked_value(name: str, value: Any) -> Any:
    return DECLARATIONS[name].check(name, value)


def named_ids(name: str, value: Any) -> Iterable[int]:
    """The token ids in an option's checked value."""
    check = DECLARATIONS[name].check
    if check is _biases:
        return itertools.chain(*dict(value))
    if check is _id_sequences:
        return itertools.chain(*value)
    return value if check is _ids else ()


def checked_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, each checked alone."""
    known = GenerationOptions.__annotations__
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise OptionError(f"{name!r} is not a generation option.{hint} The options are {', '.join(known)}.")
    return {name: checked_value(name, value) for name, value in given.items() if value is not None}


def with_sampling_mode(values: Mapping[str, Any]) -> dict[str, Any]:
    """A temperature or a filter turns sampling on. A temperature of 0 is greedy, whatever the filters and the seed."""
    is_contrastive = bool(values.get("penalty_alpha"))
    if values.get("temperature") == 0:
        unused = {"do_sample", *_of_mode("sampling")} - ({"top_k"} if is_contrastive else set())
        return {name: value for name, value in values.items() if name not in unused}
    filters = any(values[name] != getattr(Options, name) for name in values.keys() & {"top_k", "top_p", "min_p"})
    return ({"do_sample": True} if ("temperature" in values or filters) and not is_contrastive else {}) | dict(values)


def defaults_for(given: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The model's settings that count beside a caller's checked options. None of them chooses the mode."""
    unused = {*given, *given.get("ignore_generation_config", ())}
    for name in UNSUPPORTED_SETTINGS:
        if settings.get(name) and name not in unused:
            raise OptionError(
                f"The model's generation config sets {name}, which changes its text and which nspeed lacks. "
                f"To generate without it, name it in ignore_generation_config."
            )
        unused.add(name)
    if not given.get("do_sample"):
        unused.update(_of_mode("sampling"))
    if given.get("num_beams", Options.num_beams) == 1:
        unused.update(_of_mode("beam"))
    if given.keys() & {"json_schema", "regex"}:
        unused.update(AGAINST_GRAMMARS)
    if given.get("tools"):
        unused.update(NGRAM_BANS)
    if given.keys() & {"min_new_tokens", "min_length"}:
        # The model's limit must not cut a reply below the caller's minimum.
        least = max(given.get("min_new_tokens", 0) + 1, given.get("min_length", 0))
        unused.update(name for name in _LENGTH_PAIRS[0] if settings.get(name, least) < least)
    for first, second in _LENGTH_PAIRS:
        if given.keys() & {first, second}:
            unused.update((first, second))
        elif first in settings and first not in unused:
            unused.add(second)
    return {name: value for name, value in settings.items() if name not in unused}


def parse_options(given: Mapping[str, Any], eos_token_ids: tuple[int, ...], from_model: Mapping[str, Any]) -> Options:
    """Check a caller's options. The model's EOS ids and settings supply what is left out."""
    values = with_sampling_mode(checked_values(given))
    defaults: dict[str, Any] = {
        "eos_token_id": eos_token_ids,
        "max_new_tokens": max(Options.max_new_tokens, values.get("min_new_tokens", 0), values.get("min_length", 0)),
    }
    if values.get("do_sample"):
        defaults["top_k"] = _SAMPLING_TOP_K
    elif values.get("penalty_alpha"):
        defaults["top_k"] = _CONTRASTIVE_TOP_K
    options = Options(**{**defaults, **from_model, **values})
    _check_pairs(values)
    _check_mode(options)
    if values.keys() & CHAT_OPTIONS:
        callable_tools(options.tools, options.tool_choice, options.allowed_tools)
    return options


def _check_pairs(values: Mapping[str, Any]) -> None:
    for one, other in (*_LENGTH_PAIRS, ("json_schema", "regex")):
        if one in values and other in values:
            raise OptionError(f"Give {one} or {other}, not both.")
    for least, most in (("min_new_tokens", "max_new_tokens"), ("min_length", "max_length")):
        if 0 <= values.get(most, UNTIL_THE_END) < values.get(least, 0):
            raise OptionError(f"{least} is {values[least]}, which is more than {most}, {values[most]}.")


def _check_mode(options: Options) -> None:
    """An option that is left at the value which turns it off asks for nothing, so it fits every mode."""

    def refuse(names: Iterable[str], reason: str) -> None:
        for name in names:
            if getattr(options, name) != getattr(Options, name):
                raise OptionError(f"{name} {reason}.")

    draft = [] if options.draft == "off" else ["draft"]
    if options.penalty_alpha:
        refuse(["do_sample", "num_beams", *draft, "keep"], "cannot be combined with penalty_alpha. Leave one out")
        if not 2 <= options.top_k <= _MOST_SEQUENCES:
            raise OptionError(f"With penalty_alpha, top_k counts the candidates. Use 2 to {_MOST_SEQUENCES}.")
    elif not options.do_sample:
        refuse(["top_k"], "has no effect when do_sample is False. Leave one of them out")
    if not options.do_sample:
        names = [name for name in _of_mode("sampling") if name != "top_k"]
        refuse(names, "has no effect without sampling. Set do_sample=True, or leave it out")
    if options.num_beams > 1:
        refuse(draft, "cannot be combined with num_beams. Leave one out")
        if options.num_return_sequences > options.num_beams:
            raise OptionError(f"num_return_sequences cannot be more than num_beams, which is {options.num_beams}.")
    else:
        refuse(_of_mode("beam"), "has no effect with one beam. Raise num_beams, or leave it out")
        if not options.do_sample:
            refuse(["num_return_sequences"], "above 1 needs do_sample or num_beams: the sequences would all be equal")
