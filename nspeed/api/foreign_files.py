"""Supplies the graph and the tokenizer that another tool's file lacks."""

from nspeed import ir
from nspeed.api.tokenizer_cache import FileTokenizer
from nspeed.formats.gguf import tokenizer_keys
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Metadata, ModelSource
from nspeed.paths import PathLike


def open_model_file(path: PathLike) -> ModelFile:
    """A model file with its graph, whichever tool wrote it."""
    return ModelFile(path, lambda source: graph_keys(source, path))


def graph_keys(source: ModelSource, path: PathLike) -> Metadata:
    if ir.GRAPH_KEY in source.metadata:
        return {}
    from nspeed.convert.llama_cpp.gguf_import import foreign_graph

    return {ir.GRAPH_KEY: ir.to_json(foreign_graph(source, str(path)))}


def missing_tokenizer_keys(
    source: ModelSource, own: FileTokenizer, given: PathLike | None, token: str | None
) -> Metadata:
    if given is None:
        return {} if tokenizer_keys.TOKENIZER_JSON in source.metadata else own.keys(source.metadata)
    from nspeed.convert.tokenizer_override import tokenizer_from_source

    return tokenizer_from_source(given, source, token)
