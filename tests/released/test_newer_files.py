"""A file that a later release wrote is refused with the advice to upgrade, and never misread."""

import json
from pathlib import Path

import pytest

import nspeed
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.writer import StoredTensor, write_gguf


def first(graph, op):
    return next(node for node in graph["entries"]["decoder"]["nodes"] if node["op"] == op)


NEWS = {
    "version 2": lambda graph, _: graph.update(version=2, entries=None),
    "op 'teleport'": lambda graph, _: first(graph, "add").update(op="teleport"),
    "attribute 'sinks'": lambda graph, _: first(graph, "attention")["attrs"].update(sinks=4),
    "weight 'gate'": lambda graph, _: first(graph, "linear")["weights"].update(gate="token_embd.weight"),
    "activation 'xielu'": lambda graph, _: first(graph, "activation")["attrs"].update(kind="xielu"),
    "field 'mask'": lambda graph, _: first(graph, "attention").update(mask=1),
    "field 'loops'": lambda graph, _: graph["entries"]["decoder"].update(loops=2),
    "field 'constants'": lambda graph, _: graph.update(constants={}),
    "field 'sparsity'": lambda _, weights: weights["formats"][0].update(sparsity=2),
    "map 'lattice'": lambda _, weights: weights["formats"][0].update(map="lattice"),
    "field 'outliers'": lambda _, weights: next(iter(weights["tensors"].values())).update(outliers="x"),
}


@pytest.mark.parametrize("news", NEWS)
def test_the_message_names_what_is_new_and_says_to_upgrade(tmp_path, news):
    keys = ("nspeed.graph", "nspeed.weights")
    with GgufFile(Path(__file__).with_name("v1-int4.gguf")) as file:
        documents = [json.loads(file.metadata[key]) for key in keys]
        NEWS[news](*documents)
        tensors = [
            StoredTensor(name, info.shape, info.ggml_type, lambda name=name: [file.mapped(name)])
            for name, info in file.tensors.items()
        ]
        write_gguf(
            tmp_path / "m.gguf", {**file.metadata, **dict(zip(keys, map(json.dumps, documents), strict=True))}, tensors
        )
    with pytest.raises(nspeed.ModelFileError, match=rf"{news}.* Upgrade nspeed\.$"):
        nspeed.load(tmp_path / "m.gguf", threads=1)
