"""What a model file holds, as plain data. It describes any GGUF file, with or without our graph."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nspeed import ir
from nspeed.api.load import open_model_file
from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys
from nspeed.formats.gguf.metadata import get_int, get_str
from nspeed.formats.gguf.reader import GgufParts
from nspeed.formats.gguf.spec import GGML_TYPES
from nspeed.formats.model_file import ModelFile
from nspeed.formats.quality import Quality, read_quality
from nspeed.formats.retrieval import RetrievalSettings
from nspeed.formats.source import Metadata, MetadataValue
from nspeed.runtime.tokenizer.tokenizer import eos_token_ids

_WHOLE_ITEMS = 16
_FIRST_ITEMS = 4
_WHOLE_CHARACTERS = 8192  # A chat template fits; a tokenizer.json does not.
_FIRST_CHARACTERS = 60


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    format: str
    bytes: int
    transform: str | None = None  # What is done to its input, such as "scales+hadamard64".


@dataclass(frozen=True)
class RetrievalReport:
    dimensions: int | None  # Of an embedder's vectors. A reranker has none.
    pooling: list[str]
    normalized: bool
    prompts: dict[str, str]
    default_prompt: str | None


@dataclass(frozen=True)
class Report:
    """`metadata` is JSON data, in which a long list or text is `{"length": ..., "first": ...}`."""

    path: str
    name: str | None
    architecture: str | None
    parameters: int
    file_bytes: int
    bits_per_weight: float | None
    quality: Quality | None  # What a calibrated run measured.
    retrieval: RetrievalReport | None  # For an embedder or a reranker.
    context_length: int | None
    tokenizer: str | None
    vocab_size: int | None
    has_chat_template: bool
    eos_token_ids: tuple[int, ...]
    problem: str | None  # Why nspeed cannot run the file as it is.
    metadata: dict[str, Any]
    tensors: list[TensorReport]
    graph: ir.Graph | None


def inspect_model(path: str | os.PathLike[str]) -> Report:
    graph, problem = None, None
    with GgufParts(path) as file:
        metadata, tensors = file.metadata, _stored_tensors(file)
    eos_ids = eos_token_ids(metadata)
    try:
        with open_model_file(path) as model:
            graph, tensors = model.graph, _weights(model)
        if tokenizer_keys.TOKENIZER_JSON not in metadata:
            eos_ids = eos_token_ids(tokenizer_from_vocabulary(metadata))
    except ModelFileError as error:
        # Without their descriptions, the tensors of a file of ours would be reported wrongly.
        if graph is None and ir.GRAPH_KEY in metadata:
            raise
        problem = str(error)
    architecture = get_str(metadata, "general.architecture", None)
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    tokens = metadata.get(tokenizer_keys.TOKENS)
    return Report(
        path=str(file.path),
        name=get_str(metadata, "general.name", None),
        architecture=architecture,
        parameters=parameters,
        file_bytes=file.nbytes,
        bits_per_weight=8 * sum(tensor.bytes for tensor in tensors) / parameters if parameters else None,
        quality=read_quality(metadata),
        retrieval=_retrieval(graph.pooled, tensors, metadata) if graph and graph.pooled else None,
        context_length=graph.context_length if graph else get_int(metadata, f"{architecture}.context_length", None),
        tokenizer=_tokenizer_kind(metadata),
        vocab_size=len(tokens) if isinstance(tokens, list) else None,
        has_chat_template=bool(get_str(metadata, tokenizer_keys.CHAT_TEMPLATE, None)),
        eos_token_ids=eos_ids,
        problem=problem,
        metadata={key: _abridged(value) for key, value in metadata.items()},
        tensors=tensors,
        graph=graph,
    )


def graph_lines(graph: ir.Graph) -> Iterator[str]:
    """A line for each node, such as `%3 = linear(%2, weight=blk.0.attn_q.weight)`."""
    for name, entry in graph.entries.items():
        yield f"{name}:"
        for index, node in enumerate(entry.nodes):
            arguments = [
                *(f"%{source}" for source in node.inputs),
                *(f"{role}={tensor}" for role, tensor in node.weights.items()),
                *(f"{attribute}={_attribute_text(value)}" for attribute, value in node.attrs.items()),
            ]
            yield f"  %{index} = {node.op}({', '.join(arguments)})"
        for output, source in entry.outputs.items():
            yield f"  return {output} = %{source}"


def _attribute_text(value: object) -> str:
    if isinstance(value, list) and len(value) > _FIRST_ITEMS:
        return f"[{', '.join(map(_attribute_text, value[:_FIRST_ITEMS]))}, ... {len(value)} items]"
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _retrieval(entry: ir.Entry, tensors: list[TensorReport], metadata: Metadata) -> RetrievalReport:
    settings = RetrievalSettings.read(metadata)
    widths = ir.infer_widths(entry, {tensor.name: tensor.shape for tensor in tensors})
    return RetrievalReport(
        dimensions=widths[entry.outputs[ir.EMBEDDING]] if ir.EMBEDDING in entry.outputs else None,
        pooling=[node.attrs["kind"] for node in entry.nodes if node.op == "pool"],
        normalized=settings.normalized and ir.EMBEDDING in entry.outputs,
        prompts=dict(settings.prompts),
        default_prompt=settings.default_prompt,
    )


def _weights(model: ModelFile) -> list[TensorReport]:
    """Our formats are stored as plain bytes, and only the model file knows their true shapes."""
    return [
        TensorReport(
            weight.name,
            tuple(weight.shape),
            weight.format.label.lower(),
            weight.nbytes,
            weight.transform.label if weight.transform else None,
        )
        for weight in model.weights.values()
    ]


def _stored_tensors(parts: GgufParts) -> list[TensorReport]:
    return [
        TensorReport(tensor.name, tensor.shape, GGML_TYPES[tensor.ggml_type].name.lower(), tensor.nbytes)
        for tensor in (file.tensors[name] for name, file in parts.holders.items())
    ]


def _tokenizer_kind(metadata: Metadata) -> str | None:
    kinds: Mapping[str, str] = {"gpt2": "BPE", "llama": "SentencePiece BPE", "t5": "Unigram", "bert": "WordPiece"}
    model = get_str(metadata, "tokenizer.ggml.model", "none")
    parts = [] if model == "none" else [kinds.get(model, model)]
    if tokenizer_keys.TOKENIZER_JSON in metadata:
        parts.append("tokenizer.json embedded")
    return ", ".join(parts) or None


def _abridged(value: MetadataValue) -> Any:
    if isinstance(value, str):
        return value if len(value) <= _WHOLE_CHARACTERS else {"length": len(value), "first": value[:_FIRST_CHARACTERS]}
    if isinstance(value, list | np.ndarray):
        if len(value) <= _WHOLE_ITEMS:
            return [_abridged(item) for item in value]
        return {"length": len(value), "first": [_abridged(item) for item in value[:_FIRST_ITEMS]]}
    if isinstance(value, np.floating):
        # Through text, a float32 keeps its short form (1e-05). JSON has no NaN or infinity, so those stay text.
        return float(str(value)) if np.isfinite(value) else str(value)
    return value.item() if isinstance(value, np.generic) else value
