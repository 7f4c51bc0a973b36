"""A checkpoint as transformers runs it, at f32, with its tokenizer.json as it is and never with its own code."""

import importlib.util
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from nspeed.convert.adapter import read_adapter
from nspeed.convert.config import read_config
from nspeed.convert.families import model_types
from nspeed.convert.lora import with_adapter_vocabulary
from nspeed.convert.quantized.methods import quantization_method
from nspeed.convert.side_files import side_files
from nspeed.convert.tokenizer_files import load_tokenizer
from nspeed.convert.torch_file import import_torch
from nspeed.convert.verify_speech import heard_logits
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats


class Reference:
    def __init__(self, torch: Any, model: Any, tokenizer: Any, folder: Path) -> None:
        self.folder = folder  # It has the config and the files of the tokenizer and the processor.
        self._torch, self._model, self.tokenizer = torch, model, tokenizer
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.special_tokens: list[str] = tokenizer.all_special_tokens

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text))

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
        torch = self._torch
        with torch.no_grad():
            if self._model.config.is_encoder_decoder:
                answer = torch.tensor([[self._model.generation_config.decoder_start_token_id or 0, *continuation]])
                logits = self._model(torch.tensor([prompt]), decoder_input_ids=answer).logits[0].numpy()
                return logits, logits
            output = self._model(torch.tensor([prompt]), use_cache=True)
            cache_key = "cache" if "cache" in output else "past_key_values"  # Renamed during transformers 5.
            of_prompt = output.logits[0]
            steps = [of_prompt[-1]]
            # Dynamic RoPE depends on how the tokens arrive, so they come one at a time, as in generation.
            for count, token in enumerate(continuation, 1):
                if len(prompt) <= self._long_rope_threshold() < len(prompt) + count:
                    # Past it, the keys in transformers' cache are stale.
                    output = self._model(torch.tensor([[*prompt, *continuation[:count]]]), use_cache=True)
                else:
                    output = self._model(torch.tensor([[token]]), use_cache=True, **{cache_key: output[cache_key]})
                steps.append(output.logits[0, -1])
        return of_prompt.numpy(), torch.stack(steps).numpy()

    def _long_rope_threshold(self) -> float:
        """The length past which long RoPE takes its other factors."""
        config = self._model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return math.inf
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)

    def heard_logits(self, sound: Floats, token_ids: Sequence[int]) -> Floats:
        """A speech model's logits after each of its decoder's tokens."""
        return heard_logits(self._torch, self._model, self.folder, sound, token_ids)

    def last_logits(self, inputs: dict[str, Any]) -> Floats:
        """After the prompt that a processor made."""
        if getattr(self._model.config, "num_image_with_embedding", None):  # GIT takes a clip as one more axis.
            inputs = inputs | {"pixel_values": inputs["pixel_values"][None]}
        with self._torch.no_grad():
            logits: Floats = self._model(**inputs).logits[0, -1].numpy()
        return logits

    def round_matrices(self, torch_type: str) -> None:
        for parameter in self._model.parameters():
            if parameter.ndim > 1:
                parameter.data = parameter.data.to(getattr(self._torch, torch_type)).float()


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def require_reference(folder: Path, config_file: str | PathLike[str] | None, *, with_adapter: bool) -> None:
    """Stop if there is nothing to compare with."""
    config = read_config(folder, config_file)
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


def _merged(torch: Any, model: Any, adapter: Path, vocab_size: int) -> Any:
    with warnings.catch_warnings(action="ignore"):
        if vocab_size != model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        adapted = importlib.import_module("peft").PeftModel.from_pretrained(model, adapter)
        # Merging into a tied weight would change the embedding and the head alike, which training did not.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if hasattr(layer, "lora_A"):
                layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.detach().clone())
        return adapted.merge_and_unload()


@contextmanager
def open_reference(
    folder: Path, config_file: str | PathLike[str] | None, adapter: Path | None = None
) -> Iterator[Reference]:
    require_reference(folder, config_file, with_adapter=adapter is not None)
    torch, transformers = import_torch("--verify"), importlib.import_module("transformers")
    ours = read_config(folder, config_file)
    adapted = with_adapter_vocabulary(ours, read_adapter(adapter)) if adapter else ours
    with _quiet(transformers.logging), side_files(folder, ours, adapter) as beside:
        try:
            config = transformers.AutoConfig.from_pretrained(beside, trust_remote_code=False)
            options = {"config": config, "trust_remote_code": False}
            tokenizer = load_tokenizer(beside, ours)
            if getattr(config, "attn_logit_softcapping", None):
                options["attn_implementation"] = "eager"  # The default attention passes over the cap.
            kind = (
                transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
            )
            # Mllama's causal class is its text model alone.
            is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "mllama"
            if not is_causal and hasattr(config, "vision_config"):
                kind = transformers.AutoModelForImageTextToText
            if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
                kind = transformers.AutoModelForSpeechSeq2Seq
            model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
            if adapter:
                model = _merged(torch, model, adapter, adapted.count("vocab_size", config.get_text_config().vocab_size))
        except Exception as error:  # transformers has no base class for its errors.
            cause = " ".join(str(error).split())
            raise CheckpointError(f"transformers cannot load {folder}, so nothing was verified: {cause}") from error
        if missing := sorted(loading["missing_keys"]):  # It has made them up at random.
            raise CheckpointError(
                f"transformers finds no {missing[0]} in {folder}, so nothing was verified. Convert it without --verify."
            )
        yield Reference(torch, model.eval(), tokenizer, beside)
