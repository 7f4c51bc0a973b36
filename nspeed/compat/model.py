"""neural-speed's `Model`, on top of nspeed's."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import nspeed
from nspeed.api.load import model_path as model_path_of
from nspeed.compat import options as translate
from nspeed.compat.loading import imported_file, limit_context, load_for_text, quantized_file
from nspeed.compat.tensors import generate_with_hooks, id_rows, pad_id, unpadded
from nspeed.errors import Error, InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.paths import PathLike, is_checkpoint
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.options import WHOLE_PROMPT
from nspeed.utils.validation import whole_number


class _History:
    """What one row of a batch has seen since the last reset."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.first_length = 0
        self._cached: CachedSequence | None = None  # Holds the first of `ids`.

    def followed_by(self, new: list[int], engine: BaseEngine, keep: int) -> list[int]:
        """The ids and then the new ones. If those overflow the context, the oldest past the first `keep` go."""
        context = engine.context_length
        new = engine.checked(new)
        if len(self.ids) + len(new) <= context:
            return self.ids + new
        keep = min(len(self.ids), self.first_length if keep == WHOLE_PROMPT else keep)
        if keep >= context:
            raise OptionError(f"n_keep leaves no room in a context of {context} tokens. Lower it, or raise ctx_size.")
        if keep + len(new) > context:
            raise InputError(f"{len(new)} new tokens and the {keep} of n_keep do not fit in a ctx_size of {context}.")
        # What is left has to be read anew. Freeing half of the room makes that rare.
        recent = min((context - keep - len(new)) // 2, len(self.ids) - keep)
        return self.ids[:keep] + self.ids[len(self.ids) - recent :] + new

    def become(self, ids: list[int]) -> None:
        if ids[: len(self.ids)] != self.ids:
            self.release()
        self.first_length = self.first_length or len(ids)
        self.ids = ids

    def logits(self, ids: list[int], engine: BaseEngine, count: int) -> Floats:
        """Take on ids from `followed_by`, and give the logits of the last `count`."""
        self.become(ids)
        if self._cached is None or self._cached.length > len(ids) - count:
            self.release()
            self._cached = engine.new_sequence()
        return engine.extend(self._cached, ids[self._cached.length :], count)

    def release(self) -> None:
        """Free the cache, and keep the ids."""
        if self._cached is not None:
            self._cached.release()
        self._cached = None


class Model:
    """It remembers a conversation between calls, so each thread needs its own."""

    def __init__(self) -> None:
        self.bin_file: str | None = None
        self.model_type: str | None = None  # Programs set it, and nothing needs it: the file has the architecture.
        self.tokenizer: Any = None  # If a program sets it, its pad_token_id stands in for pad_token.
        self._defaults: dict[str, Any] = {}
        self._model: nspeed.Model | None = None
        self._loaded_as: object = None
        self._longest_context = 0
        self._rows: list[_History] = []
        self._ended = False

    def init(
        self,
        model_name: PathLike,
        use_quant: bool = True,
        use_gptq: bool = False,
        use_awq: bool = False,
        use_autoround: bool = False,
        weight_dtype: str = "int4",
        alg: str = "sym",
        group_size: int = 32,
        scale_dtype: str = "fp32",
        compute_dtype: str = "int8",
        use_ggml: bool = False,
        model_hub: str = "huggingface",
    ) -> None:
        """Convert and quantize a hub id or checkpoint folder, once, into nspeed's cache.

        With `use_gptq`, `use_awq` or `use_autoround`, it keeps its own codes, and only `compute_dtype` applies.
        """
        if model_hub != "huggingface":
            raise OptionError(f"model_hub cannot be {model_hub!r}. Download the checkpoint, and name its folder.")
        if not is_checkpoint(model_name):
            raise OptionError(f"init takes a hub id or a folder, and {model_name} is a file. Use init_from_bin.")
        options = {"weight_dtype": weight_dtype, "alg": alg, "group_size": group_size, "scale_dtype": scale_dtype}
        options |= {"compute_dtype": compute_dtype, "use_ggml": use_ggml}
        if use_gptq or use_awq or use_autoround:
            path = imported_file(model_name, compute_dtype)
        elif use_quant:
            path = quantized_file(model_name, translate.quantize_options(options))
        else:
            path = model_path_of(model_name)
        self.reset_kv_cache()
        self.bin_file, self._defaults = str(path), {}

    def init_from_bin(self, model_type: str, model_path: PathLike, **options: Any) -> None:
        """Load a GGUF file. The options become the defaults of later calls."""
        defaults = translate.known(options)
        self._load(os.fspath(model_path), defaults)
        self.reset_kv_cache()
        self.model_type, self.bin_file, self._defaults = model_type, os.fspath(model_path), defaults

    def quant_model(self, model_type: str, model_path: PathLike, out_path: PathLike, **options: Any) -> None:
        nspeed.quantize_model(model_path, out_path, **translate.quantize_options({"method": "rtn", **options}))

    def generate(
        self,
        input_ids: Any,
        streamer: Any = None,
        interactive: bool = False,
        ignore_prompt: bool = False,
        stopping_criteria: Callable[[Any, Any], Any] | None = None,
        **options: Any,
    ) -> list[list[int]]:
        """The ids of each row and of what follows it. `interactive` goes on from the earlier calls."""
        given = id_rows(input_ids)
        model, options = self._prepare(options)
        generation = translate.generation_options(options)
        beams = generation.get("num_beams", 1) != 1
        if streamer is not None and (len(given) > 1 or beams):
            raise OptionError("A streamer follows one sequence. Give it one prompt, and leave num_beams at 1.")
        rows, prompts = self._prompts(unpadded(given, model, options, self.tokenizer), model, options, not interactive)
        # Later rounds of a conversation return only the reply.
        shown = [[] if ignore_prompt or row.ids else ids for row, ids in zip(rows, given, strict=True)]
        if generation.get("keep") == WHOLE_PROMPT:
            generation["keep"] = max(row.first_length or len(ids) for row, ids in zip(rows, prompts, strict=True))
        if streamer is not None or stopping_criteria or generation.get("logits_processor"):
            # A hook is not told which row of a batch it is called for, so the rows take turns.
            results = [
                generate_with_hooks(model, prompt, start, streamer, stopping_criteria, generation)
                for prompt, start in zip(prompts, shown, strict=True)
            ]
        else:
            results = model.generate(prompts, **generation)

        self._switch_to(rows)
        for row, prompt, result in zip(rows, prompts, results, strict=True):
            row.become(prompt)
            row.become(prompt + result.token_ids)
        self._ended = all(result.finish_reason == "eos" for result in results)
        if os.environ.get("NEURAL_SPEED_VERBOSE") in ("0", "1"):
            for times in (result.timings for result in results):
                print(f"prefill: {times.prefill_s:.3f} s, decode: {times.decode_s:.3f} s", file=sys.stderr)
        pad, longest = pad_id(options, self.tokenizer), max(len(result.token_ids) for result in results)
        filler = [] if pad is None or beams else [pad]
        return [
            start + result.token_ids + filler * (longest - len(result.token_ids))
            for start, result in zip(shown, results, strict=True)
        ]

    def __call__(self, model_input: Any, reinit: bool = False, logits_all: bool = False, **options: Any) -> Floats:
        """Logits as [batch, 1 or tokens, vocabulary], and -inf at padding. Without `reinit`, earlier calls count."""
        given = id_rows(model_input)
        model, options = self._prepare(options)
        new = unpadded(given, model, options, self.tokenizer)
        rows, prompts = self._prompts(new, model, options, reinit)
        self._switch_to(rows)
        width = max(map(len, given)) if logits_all else 1
        out = np.full((len(rows), width, model.vocab_size), -np.inf, np.float32)
        for index, (row, prompt, ids) in enumerate(zip(rows, prompts, new, strict=True)):
            count = min(len(ids), width)
            start = 0 if given[index][: len(ids)] == ids else width - count
            out[index, start : start + count] = row.logits(prompt, model.engine, count)
        return out

    def is_token_end(self) -> bool:
        """Whether the last `generate` ended each of its rows with an EOS."""
        return self._ended

    def reset_kv_cache(self) -> None:
        """Forget the conversation."""
        self._switch_to([])
        self._ended = False
        if self._model is not None:
            self._model.reset_cache()

    def _prepare(self, given: Mapping[str, Any]) -> tuple[nspeed.Model, dict[str, Any]]:
        if self.bin_file is None:
            raise Error("The model has no weights yet. Call init or init_from_bin first.")
        options = self._defaults | translate.known(given)
        model = self._load(self.bin_file, options)
        self._defaults |= {name: options[name] for name in translate.LASTING if name in options}
        return model, options

    def _load(self, path: str, options: Mapping[str, Any]) -> nspeed.Model:
        context = whole_number("ctx_size", options.get("ctx_size", translate.DEFAULT_CONTEXT), 1)
        settings = translate.load_options(options)
        loaded_as = (path, settings, Path(path).is_file() and Path(path).stat().st_mtime_ns)
        if self._model is None or loaded_as != self._loaded_as:
            previous, self._model, self._loaded_as = self._model, load_for_text(path, **settings), loaded_as
            self._longest_context = self._model.context_length
            for row in self._rows:
                row.release()
            if previous is not None:
                previous.close()
        limit_context(self._model, self._longest_context, context, "ctx_size" in options)
        return self._model

    def _prompts(
        self, new: list[list[int]], model: nspeed.Model, options: Mapping[str, Any], restart: bool
    ) -> tuple[list[_History], list[list[int]]]:
        """The histories that the new ids go on from, and all that the model is to read for each."""
        rows = [_History() for _ in new] if restart or not self._rows else self._rows
        if len(rows) != len(new):
            raise InputError(f"The earlier calls had {len(rows)} rows, and this has {len(new)}. Call reset_kv_cache.")
        keep = whole_number("n_keep", options.get("n_keep", 0), WHOLE_PROMPT)
        return rows, [row.followed_by(ids, model.engine, keep) for row, ids in zip(rows, new, strict=True)]

    def _switch_to(self, rows: list[_History]) -> None:
        if rows is not self._rows:
            for row in self._rows:
                row.release()
        self._rows = rows
