"""The options of one call of `generate`. They have transformers' names and meanings."""

import difflib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from nspeed.errors import OptionError
from nspeed.formats.source import Floats
from nspeed.utils.validation import choose, whole_number

UNTIL_THE_END = -1
WHOLE_PROMPT = -1
SPEECH_OPTIONS = ("language", "task", "return_timestamps")
TASKS = ("transcribe", "translate")

# The options whose defaults a model's generation config replaces. The first two groups count only in their mode.
SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
BEAM_SETTINGS = ("length_penalty", "early_stopping")
UNSUPPORTED_SETTINGS = ("guidance_scale", "watermarking_config", "token_healing")
MODEL_SETTINGS = (
    *UNSUPPORTED_SETTINGS,
    *SAMPLING_SETTINGS,
    *BEAM_SETTINGS,
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "stop_strings"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "renormalize_logits"),
)

# Each takes the ids so far, the prompt's included, and the row of logits for the next token or the one just chosen.
LogitsProcessor: TypeAlias = Callable[[list[int], Floats], ArrayLike | None]
StoppingCriterion: TypeAlias = Callable[[list[int], Floats], object]


class LoadedModel(Protocol):
    """A model from `nspeed.load`, as the draft model of speculative decoding."""

    def generate(self, *args: Any, **kwargs: Any) -> Any: ...


class GenerationOptions(TypedDict, total=False):
    """The keyword arguments of `Model.generate` and `Model.stream`. None leaves an option at its default."""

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
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    logprobs: bool | None
    prompt_logprobs: bool | None
    keep: int | None
    draft: Literal["lookup"] | LoadedModel | None
    batch_size: int | None
    language: str | None
    task: Literal["transcribe", "translate"] | None
    return_timestamps: bool | None


@dataclass(frozen=True)
class Options:
    """Checked options, with the defaults filled in."""

    max_new_tokens: int = 256
    max_length: int | None = None  # Takes the place of max_new_tokens.
    min_new_tokens: int = 0
    min_length: int = 0
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: tuple[tuple[int, ...], ...] = ()
    eos_token_id: tuple[int, ...] = ()
    stopping_criteria: tuple[StoppingCriterion, ...] = ()
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    num_return_sequences: int = 1
    penalty_alpha: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_repetition_penalty: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    exponential_decay_length_penalty: tuple[int, float] | tuple[()] = ()
    renormalize_logits: bool = False
    ignore_generation_config: tuple[str, ...] = ()
    logits_processor: tuple[LogitsProcessor, ...] = ()
    json_schema: str | None = None
    regex: str | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False
    keep: int | None = None
    draft: Literal["lookup"] | LoadedModel | None = None
    # Past this many, a step is bound by arithmetic, so more would add cache memory and no speed.
    batch_size: int = 16
    language: str | None = None
    task: str | None = None
    return_timestamps: bool | None = None


_SAMPLING_TOP_K = 50  # As in transformers.
_CONTRASTIVE_TOP_K = 4  # Each candidate is run, and the method's paper finds a handful enough.
_MOST_SEQUENCES = 1024


def _several(value: Any) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= min(most, 1e30):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise OptionError(f"{name} cannot be {value!r}. Use a number {allowed}.")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        others = ', or "never"' if name == "early_stopping" else ""
        raise OptionError(f"{name} cannot be {value!r}. Use True or False{others}.")
    return bool(value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} takes text that is not empty, not {value!r:.60}.")
    return value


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
    amounts = (-math.inf if amount == -math.inf else _number(name, amount, -1e30) for _, amount in pairs)
    return tuple(zip(_id_sequences(name, [ids for ids, _ in pairs]), amounts, strict=True))


def _decay(name: str, value: Any) -> tuple[int, float] | tuple[()]:
    if not (pair := _several(value)):
        return ()
    if len(pair) != 2:
        raise OptionError(f"{name} must be a count of new tokens and a factor, such as (15, 1.2).")
    return whole_number(name, pair[0], 0), _number(name, pair[1], 1e-6, 1e6)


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
        schema = json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is a {type(schema).__name__}")
        return json.dumps(dict(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} must be a JSON object, as a dict or as text: {error}.") from None


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": partial(whole_number, least=UNTIL_THE_END),
    "max_length": partial(whole_number, least=1),
    "min_new_tokens": partial(whole_number, least=0),
    "min_length": partial(whole_number, least=0),
    "stop_strings": lambda name, value: tuple(_text(name, one) for one in _several(value)),
    "stop_token_ids": _id_sequences,
    "eos_token_id": _ids,
    "stopping_criteria": _functions,
    "do_sample": _flag,
    "temperature": partial(_number, least=0),
    "top_k": partial(whole_number, least=0),
    "top_p": partial(_number, least=0, most=1),
    "min_p": partial(_number, least=0, most=1),
    "seed": partial(whole_number, least=0),
    "num_beams": partial(whole_number, least=1, most=_MOST_SEQUENCES),
    "length_penalty": partial(_number, least=-32, most=32),
    "early_stopping": lambda name, value: value if value == "never" else _flag(name, value),
    "num_return_sequences": partial(whole_number, least=1, most=_MOST_SEQUENCES),
    "penalty_alpha": partial(_number, least=0, most=1),
    "repetition_penalty": partial(_number, least=1e-6, most=1e6),
    "no_repeat_ngram_size": partial(whole_number, least=0),
    "encoder_repetition_penalty": partial(_number, least=1e-6, most=1e6),
    "encoder_no_repeat_ngram_size": partial(whole_number, least=0),
    "sequence_bias": _biases,
    "bad_words_ids": _id_sequences,
    "suppress_tokens": _ids,
    "begin_suppress_tokens": _ids,
    "forced_bos_token_id": _ids,
    "forced_eos_token_id": _ids,
    "exponential_decay_length_penalty": _decay,
    "renormalize_logits": _flag,
    "ignore_generation_config": _setting_names,
    "logits_processor": _functions,
    "json_schema": _schema,
    "regex": _text,
    "logprobs": _flag,
    "prompt_logprobs": _flag,
    "keep": partial(whole_number, least=WHOLE_PROMPT),
    "draft": lambda name, value: value,  # The model checks this against itself.
    "batch_size": partial(whole_number, least=1, most=_MOST_SEQUENCES),
    "language": _text,
    "task": lambda name, value: choose(name, value, TASKS),
    "return_timestamps": _flag,
}


def checked_value(name: str, value: Any) -> Any:
    return _CHECKS[name](name, value)


def named_ids(name: str, value: Any) -> Iterable[int]:
    """The token ids in an option's checked value."""
    if _CHECKS[name] is _biases:
        return itertools.chain(*dict(value))
    if _CHECKS[name] is _id_sequences:
        return itertools.chain(*value)
    return value if _CHECKS[name] is _ids else ()


def checked_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, each checked alone."""
    for name in given:
        if name not in _CHECKS:
            near = difflib.get_close_matches(name, _CHECKS, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise OptionError(f"{name!r} is not a generation option.{hint} The options are {', '.join(_CHECKS)}.")
    return {name: checked_value(name, value) for name, value in given.items() if value is not None}


def parse_options(given: Mapping[str, Any], eos_token_ids: tuple[int, ...], from_model: Mapping[str, Any]) -> Options:
    """Check a caller's options. The model's EOS ids and settings supply what is left out."""
    values = checked_values(given)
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
    return options


def _check_pairs(values: Mapping[str, Any]) -> None:
    for one, other in (("max_new_tokens", "max_length"), ("min_new_tokens", "min_length"), ("json_schema", "regex")):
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

    if options.penalty_alpha:
        refuse(["do_sample", "num_beams", "draft", "keep"], "cannot be combined with penalty_alpha. Leave one out")
        if not 2 <= options.top_k <= _MOST_SEQUENCES:
            raise OptionError(f"With penalty_alpha, top_k counts the candidates. Use 2 to {_MOST_SEQUENCES}.")
    elif not options.do_sample:
        refuse(["top_k"], "has no effect without do_sample or penalty_alpha. Add one, or leave it out")
    if not options.do_sample:
        # A temperature of 0 is a common way to ask for what happens without sampling.
        names = ["top_p", "min_p", "seed"] + ["temperature"] * bool(options.temperature)
        refuse(names, "has no effect without do_sample. Add that, or leave it out")
    elif not options.temperature:
        raise OptionError("With do_sample, temperature must be above 0. For the likeliest tokens, leave both out.")
    if options.num_beams > 1:
        refuse(["draft"], "cannot be combined with num_beams. Leave one out")
        if options.num_return_sequences > options.num_beams:
            raise OptionError(f"num_return_sequences cannot be more than num_beams, which is {options.num_beams}.")
    else:
        refuse(["length_penalty", "early_stopping"], "has no effect with one beam. Raise num_beams, or leave it out")
        if not options.do_sample:
            refuse(["num_return_sequences"], "above 1 needs do_sample or num_beams: the sequences would all be equal")
