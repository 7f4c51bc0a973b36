"""Files whose graph is written out as JSON, so that it can be anything."""

import json

from fuzz.drafts import Draft, Stored

SHAPES = {"table": (8, 16), "gain": (16,), "short": (1, 16), "square": (16, 16), "one": (1,)}


def node(op, *inputs, weight=None, **attrs):
    return {"op": op, "inputs": inputs, "weights": {"weight": weight} if weight else {}, "attrs": attrs}


def entry(*nodes, output="logits"):
    """Node 1 is the tokens' embedding, these follow from 2 on, and the last is the output."""
    nodes = [node("tokens"), node("embed", 0, weight="table"), *nodes]
    return {"nodes": nodes, "outputs": {output: len(nodes) - 1}}


def doubled(times):
    """The last of these is node `times` + 1, and is 16 << `times` wide."""
    return [node("concat", at, at) for at in range(1, times + 1)]


def model(*nodes, shapes=None, formats=None, others=None, **fields):
    document = {"version": 1, "context_length": 32, "entries": {"decoder": entry(*nodes), **(others or {})}, **fields}
    draft = Draft(tensors={name: Stored.noise(shape) for name, shape in (SHAPES | (shapes or {})).items()})
    draft.metadata["nspeed.graph"] = json.dumps(document, separators=(",", ":"))
    if formats:
        draft.metadata["nspeed.weights"] = json.dumps(formats)
    return draft
