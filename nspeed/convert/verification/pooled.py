"""Compares the file of an embedder or a reranker with what sentence-transformers makes of the checkpoint."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nspeed import ir
from nspeed.convert.readers.torch_file import import_torch
from nspeed.convert.retrieval.mapping import MODES
from nspeed.convert.verification.verify import (
    FLOAT_ROUNDING,
    ROUNDING_MARGIN,
    TEXTS,
    TORCH_TYPES,
    Check,
    Verification,
    compare_ids,
    quiet,
)
from nspeed.errors import CheckpointError, Error, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.retrieval import RetrievalSettings
from nspeed.formats.source import Floats
from nspeed.paths import PathLike
from nspeed.runtime.model import Model

_LIBRARY = "sentence_transformers"
_QUERY = "How many clocks did the clockmaker have?"
_LONGEST = 1200  # Tokens. That is past the published models' windows, and takes seconds.


def require_library(config_file: PathLike | None, lora: PathLike | None) -> None:
    if config_file is not None or lora is not None:
        raise OptionError(
            "An embedder or a reranker is compared with sentence-transformers, which takes the checkpoint as it is. "
            "With --config-file or --lora, convert it without --verify."
        )
    if importlib.util.find_spec(_LIBRARY) is None:
        raise CheckpointError(
            "--verify compares an embedder or a reranker with sentence-transformers. "
            "Install it with `pip install sentence-transformers`."
        )


def verify_pooled(model_file: PathLike, folder: Path, pooling: str | None, threads: int | None) -> Verification:
    """`pooling` is the option that the file was made with."""
    with ModelFile(model_file) as file:
        labels, settings = (
            {weight.format.label for weight in file.weights.values()},
            RetrievalSettings.read(file.metadata),
        )
        scores, limit = ir.SCORE in file.graph.entries[ir.POOLED].outputs, file.graph.context_length
    torch, transformers = import_torch("--verify"), importlib.import_module("transformers")
    with (
        quiet(transformers.logging),
        warnings.catch_warnings(action="ignore"),
        Model.from_file(model_file, threads=threads, memory_dtype="f32") as model,
    ):
        # A text of all the others shows a wrong window or a wrong length limit.
        whole = " ".join(TEXTS)
        texts = [
            *TEXTS,
            "A",
            " ".join([whole] * max(1, min(2 * limit, _LONGEST) // len(model.tokenizer.encode(whole)))),
        ]
        names = [None, *settings.prompts][:3]
        try:
            reference = _load(folder, pooling, scores, torch)
            checks = [
                compare_ids(
                    "Token ids",
                    {repr(one): (model.tokenizer.encode(one), reference.tokenizer.encode(one)) for one in TEXTS},
                )
            ]
            if settings.template:  # The two cut a template in different places.
                texts = [
                    one
                    for one in texts
                    if len(model.tokenizer.encode(settings.template + settings.prompt(None) + _QUERY + one)) <= limit
                ]
                names = [None]
            run = _runner(reference, settings, scores, pooling == "rank" and bool(settings.template), torch)
            expected = np.concatenate([run(texts, name) for name in names])
            tolerance = FLOAT_ROUNDING * max(float(np.abs(expected).max()), float(scores))
            for torch_type in (torch_type for label, torch_type in TORCH_TYPES.items() if label in labels):
                for matrix in (one for one in reference.parameters() if one.ndim > 1):
                    matrix.data = matrix.data.to(getattr(torch, torch_type)).float()
                rounded = np.concatenate([run(texts, name) for name in names])
                tolerance += ROUNDING_MARGIN * float(np.abs(rounded - expected).max())
        except Error:
            raise
        except Exception as error:  # The library has no base class for its errors.
            cause = " ".join(str(error).split())[:300]
            raise CheckpointError(
                f"sentence-transformers cannot run {folder}, so nothing was verified: {cause}"
            ) from error
        found = np.concatenate(
            [
                model.rerank(_QUERY, texts, prompt_name=name, truncate=True)
                if scores
                else model.embed(texts, prompt_name=name, truncate=True)
                for name in names
            ]
        )
    distance = float(np.abs(found - expected).max()) if found.shape == expected.shape else np.inf
    detail = f"those of {len(found)} texts differ by at most {distance:.2g}; the tolerance is {tolerance:.2g}"
    return Verification((*checks, Check("Scores" if scores else "Vectors", distance <= tolerance, detail)))


def _load(folder: Path, pooling: str | None, scores: bool, torch: Any) -> Any:
    library = importlib.import_module(_LIBRARY)
    options = {"device": "cpu", "local_files_only": True, "model_kwargs": {"dtype": torch.float32}}
    if scores:
        return library.CrossEncoder(str(folder), **options)
    embedder = library.SentenceTransformer(str(folder), **options)
    if pooling:  # The library has guessed a mode, and would put texts in a chat template.
        embedder[1].pooling_mode = next(theirs for theirs, (ours, _) in MODES.items() if ours == pooling)
        embedder[0].modality_config.pop("message", None)
    return embedder


def _runner(
    reference: Any, settings: RetrievalSettings, scores: bool, frames: bool, torch: Any
) -> Callable[[list[str], str | None], Floats]:
    """With `frames`, the checkpoint lacks its template, so the reference is given texts in ours."""
    if frames:
        reference[0].modality_config.pop("message", None)
        reference[0].processing_kwargs = {"text": {"add_special_tokens": False}}

    def run(texts: list[str], name: str | None) -> Floats:
        options = {"prompt_name": name, "batch_size": 1, "show_progress_bar": False}
        if not scores:
            return np.asarray(reference.encode(texts, **options))
        pairs = [(_QUERY, text) for text in texts]
        if frames:
            pairs = [
                ("".join(piece for piece, _ in settings.framed(settings.prompt(None), *pair)), "") for pair in pairs
            ]
        return np.asarray(reference.predict(pairs, activation_fn=torch.nn.Identity(), **options))

    return run
