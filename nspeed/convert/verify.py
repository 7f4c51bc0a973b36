"""Compares a converted file with the checkpoint's tokenizer.json and with what transformers makes of its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from nspeed.convert.hub import adapter_folder, checkpoint_folder
from nspeed.convert.reference import ImageCase, Reference, open_reference, probe_sound
from nspeed.errors import CheckpointError, Error, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.runtime.model import Model
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

_PROMPT = "Once upon a time, in a town by the sea, there lived a clockmaker who had 12 clocks and no time at all. One"
_TEXTS = (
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
_NEW_TOKENS = 16
# As a fraction of the largest logit. Sums in another order stay well below it, and a wrong weight or RoPE is far above.
_FLOAT_ROUNDING = 1e-4
# A 16-bit file may differ by this many times what transformers itself does when its weights are rounded alike.
_ROUNDING_MARGIN = 2
_TORCH_TYPES = {"f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class _Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Verification:
    _checks: tuple[_Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self._checks)

    def lines(self) -> list[str]:
        return [f"{check.name}: {'ok' if check.ok else 'MISMATCH'} ({check.detail})" for check in self._checks]


def verify(
    model_file: str | PathLike[str],
    checkpoint: str | PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: str | PathLike[str] | None = None,
    lora: str | PathLike[str] | None = None,
) -> Verification:
    """Compare token ids, logits and greedy tokens. transformers holds the whole model in memory, at f32."""
    with ModelFile(model_file) as file:
        if file.is_quantized:
            raise OptionError(f"{model_file} is quantized, and only an f32, f16 or bf16 file can be verified.")
        labels = {weight.format.label for weight in file.weights.values()}
    folder = checkpoint_folder(checkpoint, revision=revision, token=token, config_file=config_file)
    adapter = None if lora is None else adapter_folder(lora, token)
    with (
        open_reference(folder, config_file, adapter) as reference,
        Model.from_file(model_file, memory_dtype="f32") as model,
    ):
        narrow_types = [torch_type for label, torch_type in _TORCH_TYPES.items() if label in labels]
        # transformers makes crops only with torchvision, and its model then lacks their adapter.
        if "image" in model.media.settings and model.media.settings["image"].text("kind") != "crops":
            return Verification(tuple(_check_with_image(folder, model, reference, narrow_types)))
        return Verification(
            (*_check_tokenizer(model.tokenizer, reference), *_check_model(model, reference, narrow_types))
        )


def _compare_ids(name: str, cases: dict[str, tuple[list[int], list[int]]]) -> _Check:
    for label, (ours, theirs) in cases.items():
        if ours != theirs:
            return _Check(name, False, f"{label} gives {ours}, and {theirs} with the checkpoint's tokenizer")
    return _Check(name, True, f"{sum(len(ours) for ours, _ in cases.values())} ids are equal")


def _check_tokenizer(tokenizer: Tokenizer, reference: Reference, case: ImageCase | None = None) -> list[_Check]:
    texts = [*_TEXTS, *(f"one{token}two {token} three" for token in reference.special_tokens[:4])]
    checks = [
        _compare_ids("Token ids", {repr(text): (tokenizer.encode(text), reference.encode(text)) for text in texts})
    ]
    chat = [dict(message) for message in _CHAT]
    if (theirs := (case and case.chat_ids(chat)) or reference.encode_chat(chat)) is not None:
        ours = tokenizer.encode_chat(chat) if tokenizer.chat_template else []
        checks.append(_compare_ids("Chat ids", {"a chat": (ours, theirs)}))
    return checks


def _check_model(model: Model, reference: Reference, narrow_types: Sequence[str]) -> list[_Check]:
    vocab_size, context = model.vocab_size, model.context_length
    if vocab_size != reference.vocab_size:
        return [_Check("Logits", False, f"{vocab_size} per token, and {reference.vocab_size} in transformers")]
    # A tokenizer may have more ids than the embedding has rows.
    prompt = [token % vocab_size for token in reference.encode(_PROMPT)][: max(1, context // 2)]
    if model.speech:
        sound = probe_sound(model.speech.settings)
        expected, tolerance = _expected(lambda: [reference.speech_logits(sound, prompt)], reference, narrow_types)
        return [_check_logits(model.logits(prompt, audio=sound), expected[0], tolerance)]
    generated = model.generate(prompt, max_new_tokens=_NEW_TOKENS, ignore_generation_config=True).token_ids
    expected, tolerance = _expected(lambda: reference.logits(prompt, generated[:-1]), reference, narrow_types)
    decoder_ids = [model.engine.encoder.start_token, *generated[:-1]] if model.engine.encoder else None
    found = model.logits(prompt, decoder_input_ids=decoder_ids)
    return [_check_logits(found, expected[0], tolerance), _check_greedy(generated, expected[1], tolerance)]


def _expected(
    run: Callable[[], Sequence[Floats]], reference: Reference, narrow_types: Sequence[str]
) -> tuple[Sequence[Floats], float]:
    """The logits that `run` gets from transformers, and their tolerance. This leaves the reference rounded."""
    expected = run()
    tolerance = _FLOAT_ROUNDING * float(np.abs(expected[0]).max())
    for torch_type in narrow_types:
        reference.round_matrices(torch_type)
        tolerance += _ROUNDING_MARGIN * max(map(_distance, run(), expected))
    return expected, tolerance


def _check_logits(found: Floats, expected: Floats, tolerance: float) -> _Check:
    distance = _distance(found, expected)
    detail = f"{len(expected)} tokens differ by at most {distance:.2g}; the tolerance is {tolerance:.2g}"
    return _Check("Logits", distance <= tolerance, detail)


def _check_with_image(folder: Path, model: Model, reference: Reference, narrow_types: Sequence[str]) -> list[_Check]:
    try:
        case = ImageCase(model, reference)
        expected = case.theirs()
    except Error:
        raise
    except Exception as error:  # transformers has no base class for its errors.
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"transformers cannot give {folder} an image, so nothing was verified: {cause}"
        ) from error
    checks = [*_check_tokenizer(model.tokenizer, reference, case), *_check_model(model, reference, narrow_types)]
    tolerance = _FLOAT_ROUNDING * float(np.abs(expected).max())
    if narrow_types:  # The reference's weights are rounded by now.
        tolerance += _ROUNDING_MARGIN * _distance(case.theirs(), expected)
    ids, logits = case.ours()
    distance = _distance(logits, expected)
    detail = f"they differ by at most {distance:.2g}; the tolerance is {tolerance:.2g}"
    checks.append(_compare_ids("Image ids", {"a prompt with an image": (ids, case.ids)}))
    return [*checks, _Check("Image logits", distance <= tolerance, detail)]


def _distance(first: Floats, second: Floats) -> float:
    return float(np.abs(first - second).max())


def _check_greedy(generated: Sequence[int], expected: Floats, tolerance: float) -> _Check:
    """transformers is fed our tokens, so that one near tie does not make every later token differ."""
    ties = 0
    for step, (token, logits) in enumerate(zip(generated, expected, strict=True), start=1):
        best = int(logits.argmax())
        if not logits[best] - logits[token] <= 2 * tolerance:
            return _Check("Greedy tokens", False, f"token {step} is {token}, and {best} in transformers")
        ties += token != best
    others = f", and {ties} tie within the tolerance" if ties else ""
    return _Check("Greedy tokens", True, f"{len(generated) - ties} are equal{others}")
