"""Does with a file what an app would: runs every entry that it has, and sometimes generates from it and inspects it."""

import numpy as np
from fuzz.seed_graphs import BLANK, BOUNDARY, LEADER, OPENER

import nspeed
from nspeed import ir
from nspeed.api.load import open_model_file
from nspeed.runtime.cache.cache_type import CACHE_TYPES
from nspeed.runtime.engine import Engine
from nspeed.runtime.runner import CrossAttentionContext, SequenceInput
from nspeed.tools.inspect import graph_lines, inspect_model

# On both sides of what makes a tile, a page and a span.
_LENGTHS = [1, 2, 3, 5] * 20 + [9] * 10 + [33] * 4 + [49, 260]


def _prompt(rng, engine):
    ids = [rng.randrange(engine.known_tokens) for _ in range(min(rng.choice(_LENGTHS), engine.context_length - 2))]
    return [LEADER, LEADER, BLANK, BOUNDARY, OPENER, *ids] if engine.decoder.attention_mask else ids or [0]


def _rows(count, width):
    return np.ones((count, width), np.float32)


def _source(engine, ids):
    if not engine.encoder:
        return None
    source, width = engine.encoder.new_sequence(), engine.encoder.feature_width
    ids = ids[: engine.encoder.most_rows or None]
    engine.step([SequenceInput(source, ids, 0, embeddings=_rows(len(ids), width) if width else None)])
    return source


def _coordinates(rng, count, largest):
    return np.array([[rng.randint(0, largest) for _ in range(count)] for _ in range(rng.randint(1, 3))])


def _as_an_image(rng, engine, past, count):
    """Some of what the tokens of an image bring. A span may begin before the step, or lie wholly outside it."""
    stops = [node.attrs["stop"] for node in engine.decoder.plan.nodes if node.op == "extras"]
    edges = sorted(rng.randint(0, past + count) for _ in range(4))
    brought = {
        "coordinates": _coordinates(rng, count, rng.choice([3, 2**31 - 1])),
        "extras": _rows(count, min(max(stops, default=1), 1000)),
        "spans": [edges[:2], edges[2:], (past + count, past + count + 9)],
    }
    return {name: value for name, value in brought.items() if rng.random() < 0.4}


def _decode(rng, engine, ids):
    """A prompt, a step of two sequences that share it, and one after a cut, as speculative decoding makes."""
    sequence = engine.new_sequence(_source(engine, ids))
    given = _rows(len(ids), engine.embedding_size) if engine.embedding_size and rng.random() < 0.1 else None
    wanted = rng.choice([1, min(4, len(ids)), len(ids)])
    hidden = _rows(wanted, engine.hidden_size) if engine.hidden_size else None
    image = _as_an_image(rng, engine, 0, len(ids))
    engine.step([SequenceInput(sequence, ids, wanted, embeddings=given, **image)], hidden=hidden)
    engine.step([SequenceInput(one, ids[-1:]) for one in (sequence, sequence.fork())[: rng.randint(1, 2)]])
    if rng.random() < 0.3 and not engine.decoder.attention_mask:
        sequence.truncate(max(0, len(ids) - 2))
        engine.step([SequenceInput(sequence, ids[:2], **_as_an_image(rng, engine, sequence.length, len(ids[:2])))])


def _pool(rng, engine, ids):
    """A batch of a text and its start."""
    types, start = [rng.randrange(2) for _ in ids], rng.randrange(len(ids))
    first = SequenceInput(engine.decoder.new_sequence(), ids, token_types=types, pool_start=start)
    engine.step([first, SequenceInput(engine.decoder.new_sequence(), ids[:3])])


def _width(entry, op):
    return next((node.attrs["width"] for node in entry.nodes if node.op == op), 0)


def _other_entries(rng, engine, graph, ids):
    for name in engine.towers.keys() & graph.entries.keys():
        width = _width(graph.entries[name], "features")
        places = _coordinates(rng, len(ids), rng.choice([3, 3, 1000])) if rng.random() < 0.5 else None
        engine.run_tower(name, _rows(len(ids), width) if width else np.array(ids), places)
    for name, entry in graph.of_kind(ir.EntryKind.MODALITY_DECODER).items():
        decoder, context = engine.modality_decoder(name), None
        if runner := engine.cross_kv_runners.get(name):
            context = CrossAttentionContext(runner.new_sequence(), 3, True)
            runner.run([SequenceInput(context.source, [0] * 3, 0, embeddings=_rows(3, _width(entry, "source")))])
        engine.step([SequenceInput(decoder.new_sequence(), ids, cross_attention=context)])


def _as_a_user(rng, path, ids):
    list(graph_lines(inspect_model(path).graph))
    with open_model_file(path) as file:
        rng.choice(list(file.weights.values())).read()
    with nspeed.load(path, threads=1) as model:
        if model.engine.output == ir.EMBEDDING:
            model.embed([ids])
            return
        options = rng.choice([{}, {"do_sample": True, "top_p": 0.9, "seed": 0}, {"num_beams": 2}])
        model.generate(ids, max_new_tokens=2, **options)


def exercise(rng, path, reached):
    """Adds to the set `reached` each stage that it gets through, and the ops that ran. An error ends it."""
    with open_model_file(path) as file:
        reached.add("opened")
        threads = 3 if rng.random() < 0.01 else 1
        engine, graph = Engine(file, threads=threads, memory_dtype=rng.choice(CACHE_TYPES)), file.graph
    reached.add("loaded")
    try:
        ids = _prompt(rng, engine)
        (_pool if graph.pooled else _decode)(rng, engine, ids)
        reached.update(["ran", *(node.op for entry in graph.entries.values() for node in entry.nodes)])
        _other_entries(rng, engine, graph, ids)
    finally:
        engine.close()
    if rng.random() < 0.04:
        _as_a_user(rng, path, ids)
