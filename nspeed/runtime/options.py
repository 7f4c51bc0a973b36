"""The options of one call of `generate`. They have transformers' names and meanings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from nspeed.formats.source import Floats

if TYPE_CHECKING:
    from nspeed.runtime.model import Model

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
    draft: "Literal['lookup'] | Model | None"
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
    draft: "Literal['lookup'] | Model | None" = None
    # Past this many, a step is bound by arithmetic, so more would add cache memory and no speed.
    batch_size: int = 16
    language: str | None = None
    task: str | None = None
    return_timestamps: bool | None = None
