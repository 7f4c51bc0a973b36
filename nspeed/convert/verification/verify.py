"""Compares a converted file with the checkpoint's tokenizer.json and with what transformers makes of its weights."""

import importlib
import importlib.util
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nspeed import ir
from nspeed.convert.config import Config, read_config
from nspeed.convert.families import has_text_only_causal_class, model_types, tensor_map_for
from nspeed.convert.hub import adapter_folder, checkpoint_folder
from nspeed.convert.lora.adapter import read_adapter
from nspeed.convert.lora.merge import with_adapter_vocabulary
from nspeed.convert.nearest import as_family
from nspeed.convert.quantized.methods import quantization_method
from nspeed.convert.readers.torch_file import import_torch
from nspeed.convert.side_files import side_files
from nspeed.convert.tokenizer.hf_tokenizer import load_tokenizer
from nspeed.convert.verification.long_range import telling_length, unmatched_frequencies
from nspeed.errors import CheckpointError, Error, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.media.images import read_image
from nspeed.paths import PathLike
from nspeed.runtime.model import Model
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.runtime.whisper.settings import SpeechSettings

log = logging.getLogger("nspeed")

_PROMPT = "Once upon a time, in a town by the sea, there lived a clockmaker who had 12 clocks and no time at all. One"
TEXTS = (
    _PROMPT,
    "  Leading spaces,\ttabs\r\nand blank lines.\n\n\n ",
    "It's 3.14159, they'd say; I'M paying $1,234,567.89!",
    "def area(r):\n    return pi * r**2  # cm^2\n",
    "Prices:\n\n1) 250\n\n2) 99\n    total =  349\n\t\t7",
    "Größe, déjà vu, cafe\u0301, Привет, 你好世界, こんにちは, مرحبا, नमस्ते, 🙂👍🏽",
)
_CHAT = (
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hi. How can I help?"},
    {"role": "user", "content": "Name a colour."},
)
_IMAGE_QUESTION = "What is in this picture?"
_NEW_TOKENS = 16
_LAST_TOKENS = 64
# As a fraction of the largest logit. Sums in another order stay well below it, and a wrong weight or RoPE is far above.
FLOAT_ROUNDING = 1e-4
# A 16-bit file may differ by this many times what transformers itself does when its weights are rounded alike.
ROUNDING_MARGIN = 2
TORCH_TYPES = {"f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Verification:
    _checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self._checks)

    def failures(self) -> str:
        return "; ".join(f"{check.name} ({check.detail:.200})" for check in self._checks if not check.ok)

    def lines(self) -> list[str]:
        return [f"{check.name}: {'ok' if check.ok else 'MISMATCH'} ({check.detail})" for check in self._checks]


def verify(
    model_file: PathLike,
    checkpoint: PathLike,
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: PathLike | None = None,
    lora: PathLike | None = None,
    like: str | None = None,
    threads: int | None = None,
) -> Verification:
    """Compare token ids, logits and greedy tokens. transformers holds the whole model in memory, at f32.

    A file that was made `like` another family is also compared at long range, as no test has covered its model.
    """
    with ModelFile(model_file) as file:
        if file.is_quantized:
            raise OptionError(f"{model_file} is quantized, and only an f32, f16 or bf16 file can be verified.")
        labels = {weight.format.label for weight in file.weights.values()}
        graph = file.graph
    folder = checkpoint_folder(checkpoint, revision=revision, token=token, config_file=config_file, like=like)
    adapter = None if lora is None else adapter_folder(lora, token)
    with (
        _open_reference(folder, config_file, adapter, like) as reference,
        Model.from_file(model_file, threads=threads, memory_dtype="f32") as model,
    ):
        narrow_types = [torch_type for label, torch_type in TORCH_TYPES.items() if label in labels]
        # These come first, since dynamic RoPE changes its frequencies as it runs, and narrow types round the reference.
        far = _check_long_range(model, graph, reference) if like else []
        # transformers makes crops only with torchvision, and its model then lacks their adapter.
        if "image" in model.media.settings and model.media.settings["image"].text("kind") != "crops":
            return Verification((*_check_with_image(folder, model, reference, narrow_types), *far))
        return Verification(
            (*_check_tokenizer(model.tokenizer, reference), *_check_model(model, reference, narrow_types), *far)
        )


def require_reference(folder: Path, config_file: PathLike | None, *, with_adapter: bool, like: str | None) -> None:
    """Stop if there is nothing to compare with."""
    config = read_config(folder, config_file)
    if like:
        _require_own_class(config, folder)
    if method := quantization_method(config, folder):
        raise CheckpointError(
            f"--verify compares unquantized models, and {method.name} has quantized this one. "
            "Convert it without --verify."
        )
    import_torch("--verify")
    model_type = config.text("model_type")
    if model_type in model_types() and model_type not in importlib.import_module("transformers").CONFIG_MAPPING:
        raise CheckpointError(
            f"--verify compares with transformers, which has no {model_type} model, and the checkpoint's own code "
            "is never run. Convert it without --verify."
        )
    if with_adapter and importlib.util.find_spec("peft") is None:
        raise CheckpointError("--verify with --lora needs PEFT. Install it with `pip install peft`.")


def _require_own_class(config: Config, folder: Path) -> None:
    if method := quantization_method(config, folder):
        raise CheckpointError(
            f"--like compares unquantized models, and {method.name} has quantized this one. Name the original."
        )
    import_torch("--like compares the file with transformers' model, and so it")
    if (model_type := config.text("model_type")) not in importlib.import_module("transformers").CONFIG_MAPPING:
        raise CheckpointError(
            f"--like compares the file with transformers, which has no {model_type} model, and the checkpoint's own "
            "code is never run. A newer transformers may have it: pip install --upgrade transformers."
        )


@dataclass(frozen=True)
class _Reference:
    """The checkpoint as transformers runs it. `folder` has its config and the tokenizer's and processor's files."""

    torch: Any
    model: Any
    tokenizer: Any
    folder: Path

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int] | None:
        """None if there is no template, or if it turns this chat down."""
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            return None
        try:
            return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        except TemplateError:
            return None

    def logits(self, prompt: Sequence[int], continuation: Sequence[int]) -> tuple[Floats, Floats]:
        """The logits at each token of the prompt, and those that a decoder chooses each next token from.

        An encoder gives no logits, so an encoder-decoder gives the second kind twice.
        """
        torch = self.torch
        with torch.no_grad():
            if self.model.config.is_encoder_decoder:
                decoder_ids = torch.tensor([[self.model.generation_config.decoder_start_token_id or 0, *continuation]])
                logits = self.model(torch.tensor([prompt]), decoder_input_ids=decoder_ids).logits[0].numpy()
                return logits, logits
            output = self.model(torch.tensor([prompt]), use_cache=True)
            cache_key = "cache" if "cache" in output else "past_key_values"  # Renamed during transformers 5.
            of_prompt = output.logits[0]
            steps = [of_prompt[-1]]
            # Dynamic RoPE depends on how the tokens arrive, so they come one at a time, as in generation.
            for count, token in enumerate(continuation, 1):
                if len(prompt) <= self._long_rope_threshold() < len(prompt) + count:
                    # Past it, the keys in transformers' cache are stale.
                    output = self.model(torch.tensor([[*prompt, *continuation[:count]]]), use_cache=True)
                else:
                    output = self.model(torch.tensor([[token]]), use_cache=True, **{cache_key: output[cache_key]})
                steps.append(output.logits[0, -1])
        return of_prompt.numpy(), torch.stack(steps).numpy()

    def _long_rope_threshold(self) -> float:
        """The length past which LongRoPE takes its other factors."""
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return math.inf
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)

    def speech_logits(self, sound: Floats, token_ids: Sequence[int]) -> Floats:
        """A speech model's logits after each of its decoder's tokens."""
        extractor_class = importlib.import_module("transformers").WhisperFeatureExtractor
        try:
            extractor = extractor_class.from_pretrained(self.folder)
        except OSError:  # The checkpoint has none, and conversion took the defaults too.
            extractor = extractor_class(self.model.config.num_mel_bins)
        length = 2 * self.model.config.max_source_positions * extractor.hop_length
        features = extractor(sound, sampling_rate=extractor.sampling_rate, max_length=length, return_tensors="pt")
        with self.torch.no_grad():
            output = self.model(features.input_features, decoder_input_ids=self.torch.tensor([token_ids]))
        return np.asarray(output.logits[0])

    def round_matrices(self, torch_type: str) -> None:
        for parameter in self.model.parameters():
            if parameter.ndim > 1:
                parameter.data = parameter.data.to(getattr(self.torch, torch_type)).float()


@contextmanager
def quiet(logging: Any) -> Iterator[None]:
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _with_adapter(torch: Any, model: Any, adapter: Path, config: Config) -> Any:
    rows = model.config.get_text_config().vocab_size
    with warnings.catch_warnings(action="ignore"):
        if (vocab_size := config.count("vocab_size", rows)) != rows:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        adapted = importlib.import_module("peft").PeftModel.from_pretrained(model, adapter)
        # Merging into a tied weight would change the embedding and the head alike, which training did not.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if hasattr(layer, "lora_A"):
                layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.detach().clone())
        return adapted.merge_and_unload()


def _auto_class(transformers: Any, config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (not is_causal or has_text_only_causal_class(config.model_type)) and hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


@contextmanager
def _open_reference(
    folder: Path, config_file: PathLike | None, adapter: Path | None, like: str | None
) -> Iterator[_Reference]:
    require_reference(folder, config_file, with_adapter=adapter is not None, like=like)
    torch, transformers = import_torch("--verify"), importlib.import_module("transformers")
    ours = read_config(folder, config_file)
    adapted = (
        with_adapter_vocabulary(ours, tensor_map_for(as_family(ours, like)), read_adapter(adapter)) if adapter else ours
    )
    with quiet(transformers.logging), side_files(folder, ours, adapter) as beside:
        try:
            config = transformers.AutoConfig.from_pretrained(beside, trust_remote_code=False)
            options = {"config": config, "dtype": torch.float32, "trust_remote_code": False}
            tokenizer = load_tokenizer(beside, ours)
            if getattr(config, "attn_logit_softcapping", None):
                options["attn_implementation"] = "eager"  # The default attention ignores the soft cap.
            auto_class = _auto_class(transformers, config)
            model, loading = auto_class.from_pretrained(folder, output_loading_info=True, **options)
            if adapter:
                model = _with_adapter(torch, model, adapter, adapted)
        except Exception as error:  # transformers has no base class for its errors.
            cause = " ".join(str(error).split())
            raise CheckpointError(f"transformers cannot load {folder}, so nothing was verified: {cause}") from error
        if missing := sorted(loading["missing_keys"]):  # transformers has initialized them at random.
            raise CheckpointError(
                f"transformers finds no {missing[0]} in {folder}, so nothing was verified."
                + ("" if like else " Convert it without --verify.")
            )
        yield _Reference(torch, model.eval(), tokenizer, beside)


def _probe_sound(settings: SpeechSettings) -> Floats:
    """A rising tone that pulses, over a little noise, so that every mel has something to show."""
    time = np.arange(settings.window_frames * settings.hop_length // 8) / settings.sampling_rate
    tone = np.sin(2 * np.pi * (100 + 600 * time) * time) * np.sin(2 * np.pi * 2 * time) ** 2
    return np.asarray(0.3 * tone + np.random.default_rng(0).normal(0, 0.01, len(time)), np.float32)


def _probe_picture() -> Any:
    """Waves, which differ by channel and direction so that no mix-up of axes can pass."""
    rows, columns, channels = np.mgrid[:230, :500, :3]
    return read_image(0.5 + 0.5 * np.sin(rows / (9 + 7 * channels)) * np.cos(columns * (rows + 90) / 4000 + channels))


def _load_processor(reference: _Reference) -> Any:
    """Without any part for video, which transformers has only with torchvision."""
    transformers, folder = importlib.import_module("transformers"), reference.folder
    usual = transformers.PROCESSOR_MAPPING.get(type(reference.model.config), None)
    if usual is None or "video_processor" not in usual.get_attributes():
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, backend="pil")
    if reference.model.config.model_type == "gemma4_unified":
        # Its own class needs torchvision, and differs from this one only by joining each block of patches into one.
        images = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
        images.patch_size, images.pooling_kernel_size = images.patch_size * images.pooling_kernel_size, 1
    else:
        images = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, backend="pil")
    parts = {"image_processor": images, "tokenizer": reference.tokenizer}
    lenient: Any = type(usual.__name__, (usual,), {"check_argument_for_proper_class": lambda *_: None})
    settings, _ = usual.get_processor_dict(folder)
    return lenient.from_args_and_dict([parts.get(name) for name in usual.get_attributes()], settings)


class _ImageCase:
    """A prompt with an image, run both ways. It raises transformers' own error if that cannot load the processor."""

    def __init__(self, model: Model, reference: _Reference) -> None:
        settings, self._model, self._reference = model.media.require("image"), model, reference
        self.processor = _load_processor(reference)
        self.processor.tokenizer = reference.tokenizer
        placeholder = settings.whole("placeholder" if settings.has("placeholder") else "token", 0)
        image_leads, marker = settings.flag("leads"), model.tokenizer.decode([placeholder])
        self._text = _IMAGE_QUESTION if image_leads else f"{marker}\n{_IMAGE_QUESTION}"
        self._options: dict[str, Any] = {"images": _probe_picture()}
        sizes: dict[str, Any] = {}
        if settings.has("longest_edge") and settings.flag("split"):  # Three tiles show as much as seventeen.
            self._options["image_size"] = 2 * settings.whole("size")
            sizes = {"size": {"longest_edge": self._options["image_size"]}}
        if settings.has("most_crops"):  # Gemma 3's processor overrules its own pan-and-scan settings.
            own = self.processor.image_processor.to_dict()
            sizes = {name: value for name, value in own.items() if "pan_and_scan" in name and value is not None}
        inputs = dict(self.processor(text=self._text, images=[self._options["images"]], return_tensors="pt", **sizes))
        if image_leads and int(inputs["input_ids"][0, -1]) in model.tokenizer.eos_token_ids:
            inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
        self._inputs = inputs
        self.ids: list[int] = inputs["input_ids"][0].tolist()

    def theirs(self) -> Floats:
        inputs, model = self._inputs, self._reference.model
        if getattr(model.config, "num_image_with_embedding", None):  # GIT takes a clip as one more axis.
            inputs = inputs | {"pixel_values": inputs["pixel_values"][None]}
        if model.config.model_type == "gemma4_unified":
            # Left alone, this class lets the blocks without a window look ahead in an image too. Gemma 4's do not.
            kinds = inputs["mm_token_type_ids"]
            masks = model.create_masks_for_generate(model.config, kinds[..., None].float(), None, None, None, kinds)
            inputs = inputs | {"attention_mask": masks}
        with self._reference.torch.no_grad():
            logits = np.asarray(model(**inputs).logits[0, -1])
        # A model with M-RoPE keeps the image's shift of positions, and would apply it to the next text too.
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None
        return logits

    def ours(self) -> tuple[list[int], Floats]:
        """The prompt's ids, and the logits after it."""
        rows: list[Floats] = []

        def record(ids: object, logits: Floats) -> Floats:
            rows.append(logits.copy())
            return logits

        options: dict[str, Any] = self._options | {"max_new_tokens": 1, "ignore_generation_config": True}
        result = self._model.generate(self._text, logits_processor=record, **options)
        return result.prompt_token_ids, rows[0]

    def chat_ids(self, chat: list[dict[str, str]]) -> list[int] | None:
        """The processor's template may want each text as a part, and the processor may add BOS."""
        if not self.processor.chat_template:
            return None
        parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in chat]
        return list(self.processor.apply_chat_template(parts, add_generation_prompt=True, tokenize=True)[0])


def compare_ids(name: str, cases: dict[str, tuple[list[int], list[int]]]) -> Check:
    for label, (ours, theirs) in cases.items():
        if ours != theirs:
            return Check(name, False, f"{label} gives {ours}, and {theirs} with the checkpoint's tokenizer")
    return Check(name, True, f"{sum(len(ours) for ours, _ in cases.values())} ids are equal")


def _check_tokenizer(tokenizer: Tokenizer, reference: _Reference, case: _ImageCase | None = None) -> list[Check]:
    texts = [*TEXTS, *(f"one{token}two {token} three" for token in reference.tokenizer.all_special_tokens[:4])]
    cases = {repr(text): (tokenizer.encode(text), reference.tokenizer.encode(text)) for text in texts}
    checks = [compare_ids("Token ids", cases)]
    chat = [dict(message) for message in _CHAT]
    if (theirs := (case and case.chat_ids(chat)) or reference.encode_chat(chat)) is not None:
        ours = tokenizer.encode_chat(chat) if tokenizer.chat_template else []
        checks.append(compare_ids("Chat ids", {"a chat": (ours, theirs)}))
    return checks


def _check_model(model: Model, reference: _Reference, narrow_types: Sequence[str]) -> list[Check]:
    vocab_size, context = model.vocab_size, model.context_length
    if vocab_size != (theirs := reference.model.config.get_text_config().vocab_size):
        return [Check("Logits", False, f"{vocab_size} per token, and {theirs} in transformers")]
    # A tokenizer may have more ids than the embedding has rows.
    prompt = [token % vocab_size for token in reference.tokenizer.encode(_PROMPT)][: max(1, context // 2)]
    if model.speech:
        sound = _probe_sound(model.speech.settings)
        expected, tolerance = _expected(lambda: [reference.speech_logits(sound, prompt)], reference, narrow_types)
        return [_check_logits(model.logits(prompt, audio=sound), expected[0], tolerance)]
    generated = model.generate(prompt, max_new_tokens=_NEW_TOKENS, ignore_generation_config=True).token_ids
    expected, tolerance = _expected(lambda: reference.logits(prompt, generated[:-1]), reference, narrow_types)
    decoder_ids = [model.engine.encoder.start_token, *generated[:-1]] if model.engine.encoder else None
    found = model.logits(prompt, decoder_input_ids=decoder_ids)
    return [_check_logits(found, expected[0], tolerance), _check_greedy(generated, expected[1], tolerance)]


def _check_long_range(model: Model, graph: ir.Graph, reference: _Reference) -> list[Check]:
    if model.engine.encoder:
        raise CheckpointError("--like cannot check an encoder-decoder at long range, so it takes only decoders.")
    checks = []
    if (unmatched := unmatched_frequencies(graph, reference.model.get_decoder())) is not None:
        checks.append(Check("RoPE", not unmatched, "its frequencies differ" if unmatched else "its frequencies agree"))
    config = reference.model.config.get_text_config()
    length = telling_length(graph, config.to_dict())
    log.info("Comparing with transformers on %d tokens.", length)
    # Tokens in no order make the logits depend on the whole prompt, and these are all ordinary ones.
    pool = [
        token % model.vocab_size
        for text in TEXTS
        for token in reference.tokenizer.encode(text, add_special_tokens=False)
    ]
    start = [token % model.vocab_size for token in reference.tokenizer.encode(_PROMPT)[:1]]
    ids, kept = [*start, *np.random.default_rng(0).choice(pool, length - 1).tolist()], min(length, _LAST_TOKENS)
    try:
        with reference.torch.no_grad():
            output = reference.model(reference.torch.tensor([ids]), use_cache=False, logits_to_keep=kept)
    except Exception as error:  # transformers has no base class for its errors.
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(f"transformers cannot run {length:,} tokens, so nothing was verified: {cause}") from error
    expected = output.logits[0, -kept:].numpy()
    with model.engine.new_sequence() as sequence:
        found = model.engine.extend(sequence, ids, logits=kept)
    distance = _distance(found, expected) if found.shape == expected.shape else math.inf
    tolerance = FLOAT_ROUNDING * float(np.abs(expected).max())
    detail = f"the last {kept} of {length:,} tokens differ by at most {distance:.2g}; the tolerance is {tolerance:.2g}"
    return [*checks, Check("Long prompt", distance <= tolerance, detail)]


def _expected(
    run: Callable[[], Sequence[Floats]], reference: _Reference, narrow_types: Sequence[str]
) -> tuple[Sequence[Floats], float]:
    """The logits that `run` gets from transformers, and their tolerance. This leaves the reference rounded."""
    expected = run()
    tolerance = FLOAT_ROUNDING * float(np.abs(expected[0]).max())
    for torch_type in narrow_types:
        reference.round_matrices(torch_type)
        tolerance += ROUNDING_MARGIN * max(map(_distance, run(), expected))
    return expected, tolerance


def _check_logits(found: Floats, expected: Floats, tolerance: float) -> Check:
    distance = _distance(found, expected)
    detail = f"{len(expected)} tokens differ by at most {distance:.2g}; the tolerance is {tolerance:.2g}"
    return Check("Logits", distance <= tolerance, detail)


def _check_with_image(folder: Path, model: Model, reference: _Reference, narrow_types: Sequence[str]) -> list[Check]:
    try:
        case = _ImageCase(model, reference)
        expected = case.theirs()
    except Error:
        raise
    except Exception as error:  # transformers has no base class for its errors.
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"transformers cannot give {folder} an image, so nothing was verified: {cause}"
        ) from error
    checks = [*_check_tokenizer(model.tokenizer, reference, case), *_check_model(model, reference, narrow_types)]
    tolerance = FLOAT_ROUNDING * float(np.abs(expected).max())
    if narrow_types:  # The reference's weights are rounded by now.
        tolerance += ROUNDING_MARGIN * _distance(case.theirs(), expected)
    ids, logits = case.ours()
    distance = _distance(logits, expected)
    detail = f"they differ by at most {distance:.2g}; the tolerance is {tolerance:.2g}"
    checks.append(compare_ids("Image ids", {"a prompt with an image": (ids, case.ids)}))
    return [*checks, Check("Image logits", distance <= tolerance, detail)]


def _distance(first: Floats, second: Floats) -> float:
    return float(np.abs(first - second).max())


def _check_greedy(generated: Sequence[int], expected: Floats, tolerance: float) -> Check:
    """transformers is fed our tokens, so that one near tie does not make every later token differ."""
    ties = 0
    for step, (token, logits) in enumerate(zip(generated, expected, strict=True), start=1):
        best = int(logits.argmax())
        if not logits[best] - logits[token] <= 2 * tolerance:
            return Check("Greedy tokens", False, f"token {step} is {token}, and {best} in transformers")
        ties += token != best
    others = f", and {ties} tie within the tolerance" if ties else ""
    return Check("Greedy tokens", True, f"{len(generated) - ties} are equal{others}")
