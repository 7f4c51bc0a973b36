"""T5 and Jamba files that have only llama.cpp's keys get the graph that conversion gives them."""

import pytest

from nspeed import ir
from nspeed.convert.llama_cpp.gguf_import import foreign_graph
from nspeed.convert.tensors import constant
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import ModelSource
from support.conversion import convert
from support.models.family_cases import all_cases

CASES = {case.name: case for case in all_cases()}


@pytest.mark.parametrize("name", ["t5", "t5-flan", "jamba", "jamba-dense"])
def test_a_file_without_our_keys_gets_the_same_graph(tmp_path, name):
    CASES[name].prepare(tmp_path)
    with ModelFile(convert(tmp_path)) as file:
        source = file.source()
        metadata = {key: value for key, value in source.metadata.items() if not key.startswith("nspeed.")}
        unread = {"dec.blk.0.cross_attn_rel_b.weight": constant([[1.0]])} if name == "t5" else {}
        graph = foreign_graph(ModelSource(metadata, {**source.tensors, **unread}), "file")
        assert ir.to_json(graph) == source.metadata[ir.GRAPH_KEY]
