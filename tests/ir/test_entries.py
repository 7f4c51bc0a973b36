"""Checks that span nodes and entries."""

import pytest

from nspeed import ModelFileError, ir

SHAPES = {"table": (10, 8), "keys": (8, 8), "bias": (4, 2)}
HEADS = {"heads": 2, "kv_heads": 2, "scale": 1.0}


def graph_of(decode, *, width=8, encode=lambda g, x: g.attention(x, x, x, causal=False, **HEADS)):
    g = ir.Builder()
    source = g.encoder(encode(g, g.embed(g.tokens, "table")), width=width, start_token=0)
    return g.decoder(g.linear(decode(g, g.embed(g.tokens, "table"), source), "table"), 32)


def cross(g, x, source):
    return g.cross_attention(x, g.linear(source, "keys"), source, **HEADS)


def then_attend(*layers):
    def decode(g, x, source):
        for options in layers:
            x = g.attention(x, x, x, **HEADS, **options)
        return cross(g, x, source)

    return decode


def test_an_encoder_has_no_output_head():
    graph = graph_of(cross, encode=lambda g, x: g.linear(x, "keys"))
    ir.check_graph(graph, SHAPES)
    assert ir.from_json(ir.to_json(graph)) == graph
    assert ir.matrix_roles(graph) == {"table": ir.Role.HEAD, "keys": ir.Role.LINEAR}


def test_an_entrys_kind_follows_from_its_name_and_its_output():
    outputs = {"decoder": "logits", "encoder": "states", "eyes": "rows", "seeing": "logits", "later": "scores"}
    graph = ir.Graph({name: ir.Entry((), {output: 0}) for name, output in outputs.items()}, 8)
    kinds = ir.EntryKind
    assert [*map(graph.kind, outputs)] == [kinds.DECODER, kinds.ENCODER, kinds.TOWER, kinds.MODALITY_DECODER, None]
    assert ir.Graph({"decoder": graph.entries["later"]}, 8).decoder is None


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (graph_of(lambda g, x, source: x + source), "cannot read the source"),
        (graph_of(lambda g, x, source: g.unfold(source, 1)), "cannot read the source"),
        (graph_of(lambda g, x, source: source), "the source's rows"),
        (graph_of(lambda g, x, source: g.cross_attention(x, x, source, **HEADS)), "from the tokens to the source"),
        (graph_of(lambda g, x, source: x, width=9), "no encoder gives"),
        (graph_of(cross, encode=lambda g, x: g.unfold(x, 1)), "parts of a decoder"),
        (graph_of(then_attend({"causal": False})), "not causal"),
        (graph_of(then_attend({"restart_after": 1}, {})), "disagree"),
        (graph_of(then_attend({"prefix_before": 1, "window": 4})), "needs causal attention"),
        (graph_of(then_attend({"bias": "bias"})), "goes with buckets"),
        (graph_of(then_attend({"bias": "bias", "buckets": [0, 4, 1]})), "bias's rows"),
        (graph_of(lambda g, x, source: g.embed(g.infill_positions([1])[0], "table")), "need attention with a prefix"),
    ],
)
def test_a_graph_whose_parts_do_not_fit_is_refused(graph, words):
    with pytest.raises(ModelFileError, match=words):
        ir.check_graph(graph, SHAPES)
