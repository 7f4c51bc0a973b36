"""A plan must compute what its graph says, whatever it fuses, narrows or overwrites."""

import numpy as np
import pytest

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.graph import compile_plan
from support.graphs import engine_for, interpret

WIDTH = 24


def random_graph(rng):
    g, tensors = ir.Builder(), {}

    def tensor(*shape):
        tensors[f"t{len(tensors)}"] = rng.normal(0, 0.2 if len(shape) > 1 else 1, shape).astype(np.float32)
        return f"t{len(tensors) - 1}"

    def linear(x, rows=WIDTH):
        return g.linear(x, tensor(rows, WIDTH), tensor(rows) if rng.random() < 0.5 else None)

    def rope(x):
        return g.rope(x, angles, head_dim=int(rng.choice([12, 12, 6])), interleaved=bool(rng.random() < 0.8))

    def pick():
        return values[-min(len(values), int(rng.geometric(0.5)))]

    def gated(x):
        up = linear(x)
        return g.activation(linear(x), "silu") * up

    def joint_gated(x):
        inner = int(rng.choice([32, 32, 20]))
        gate, up = g.split(joint := linear(x, 2 * inner), [inner, inner])[:: rng.choice([1, -1])]
        mixed = g.linear(g.activation(gate, "silu") * up, tensor(WIDTH, inner))
        return mixed if rng.random() < 0.8 else mixed + g.linear(joint, tensor(WIDTH, 2 * inner))

    def many_row_steps(x):
        for _ in range(10):
            x = g.scale(x + pick(), 0.5)
        return x

    def head_norm(x):
        size = int(rng.choice([12, 12, 6]))
        return g.layer_norm(x, tensor(size), tensor(WIDTH), eps=0.1, head_dim=size)

    def attend(q, k):
        return g.attention(q, k, pick(), heads=2, kv_heads=2, scale=0.2, window=3, softcap=2, alibi=[0.5, 0.1])

    def attend_twice():
        k, v = rope(pick()), pick()
        first = g.attention(rope(pick()), k, v, heads=2, kv_heads=2, scale=0.2, sinks=tensor(2))
        window = 3 if rng.random() < 0.3 else None
        second = g.attention(rope(head_norm(linear(first))), k, v, heads=2, kv_heads=2, scale=0.3, window=window)
        return second if rng.random() < 0.8 else g.attention(pick(), k, v, heads=2, kv_heads=2, scale=0.2)

    def attend_to_latent():
        """As in MLA, unless RoPE reaches the latent, a norm changes it, or it lies elsewhere in the key."""
        turned = int(rng.choice([4, 4, 4, 2]))
        latent, shared = linear(pick(), 12 - turned), linear(pick(), turned)
        k = g.concat([shared, latent][:: rng.choice([1, 1, 1, -1])])
        k = k if rng.random() < 0.8 else g.rms_norm(k, tensor(12), eps=0.1, head_dim=12)
        q, k = (g.rope(x, angles, head_dim=12, interleaved=True) for x in (head_norm(pick()), k))
        mixed = g.attention(q, k, latent, heads=2, kv_heads=1, scale=0.2)
        if rng.random() < 0.3:
            mixed = mixed + g.attention(pick(), k, latent, heads=2, kv_heads=1, scale=0.3)
        return g.linear(mixed, tensor(WIDTH, 2 * (12 - turned)))

    def experts(x, router_input=None):
        shapes = {"router": (3, WIDTH), "gate": (3, 10, WIDTH), "up": (3, 10, WIDTH), "down": (3, WIDTH, 10)}
        weights = {role: tensor(*shape) for role, shape in shapes.items()}
        return g.experts(x, weights, activation="silu", used=2, normalize=True, router_input=router_input)

    angles = g.rope_angles([1.0, 0.1], magnitude=1.1)
    values = [g.embed(g.tokens, tensor(10, WIDTH)), g.embed(g.positions, tensor(16, WIDTH))]
    makers = [
        lambda: linear(pick()),
        lambda: linear(pick()) + linear(pick()),
        lambda: gated(pick()),
        lambda: joint_gated(pick()),
        lambda: many_row_steps(pick()),
        lambda: g.split(linear(pick(), WIDTH + 5), [3, WIDTH, 2])[1],
        lambda: g.rms_norm(pick(), tensor(WIDTH), eps=0.1),
        lambda: g.layer_norm(pick(), tensor(WIDTH), tensor(WIDTH), eps=0.1),
        lambda: g.activation(pick(), "relu"),
        lambda: pick() + pick(),
        lambda: pick() * pick(),
        lambda: rope(pick()),
        lambda: g.attention(pick(), pick(), pick(), heads=2, kv_heads=2, scale=0.2),
        lambda: g.attention(rope(pick()), rope(pick()), pick(), heads=2, kv_heads=2, scale=0.2),
        lambda: attend(head_norm(pick()), pick()),
        lambda: attend(rope(head_norm(pick())), rope(head_norm(pick()))),
        lambda: head_norm(pick()),
        lambda: pick() + g.rms_norm(pick(), tensor(WIDTH), eps=0.1),
        lambda: g.scale(pick(), 0.7),
        lambda: g.softcap(pick(), 1.5),
        lambda: g.clamp(pick(), 0.8),
        lambda: experts(pick()),
        lambda: pick() + g.scale(experts(g.rms_norm(pick(), tensor(WIDTH), eps=0.1)), 0.5),
        lambda: experts(g.rms_norm(pick(), tensor(WIDTH), eps=0.1), pick()) + pick(),
        lambda: experts(pick(), g.rms_norm(pick(), tensor(WIDTH), eps=0.1)),
        lambda: g.clip(pick(), -0.2, 0.9),
        lambda: g.rope(pick(), g.concat([angles, g.rope_angles([0.3, 2])]), head_dim=12, interleaved=False, sections=2),
        attend_twice,
        attend_to_latent,
        lambda: g.attention(pick(), pick(), head_norm(pick()), heads=2, kv_heads=2, scale=0.2),
        lambda: g.head_linear(pick(), tensor(2, 7, 7)),
        lambda: g.concat([g.split(pick(), [5, WIDTH - 5])[1], linear(pick(), 5)]),
    ]
    for _ in range(rng.integers(0, 14)):
        values.append(makers[rng.integers(len(makers))]())
    return g.decoder(values[-1], 16), tensors


def test_random_graphs_equal_their_direct_reading(tmp_path):
    tokens = [3, 1, 4, 1, 5, 9, 2, 6, 5]
    for seed in range(400):
        graph, tensors = random_graph(np.random.default_rng(seed))
        engine = engine_for(tmp_path / "graph.gguf", graph, tensors, prompt_chunk=5)
        expected = interpret(graph, tensors, tokens)[-3:]
        found = engine.extend(engine.new_sequence(), tokens, logits=3)
        assert np.abs(found - expected).max() <= 2e-5 * max(1, np.abs(expected).max()), f"seed {seed}"


@pytest.fixture
def plan(f32_file):
    with ModelFile(f32_file) as file:
        shapes = {name: weight.shape for name, weight in file.weights.items()}
        return compile_plan(file.graph.entries[ir.DECODER], ir.LOGITS, shapes, lambda name: None)


def test_a_layer_takes_five_fused_ops_and_the_last_runs_on_the_wanted_rows(plan):
    attention = ["matmul attn_q+attn_k+attn_v", "attention"]
    rest = ["matmul attn_output", "matmul ffn_gate+ffn_up", "matmul ffn_down"]
    fused = [op for op in plan.fused_ops if op.label not in ("embed", "rope_angles", "select")]
    assert [op.label for op in fused] == [*attention, *rest, *attention, *rest, "matmul head"]
    assert [op.writes[0] in plan.selected for op in fused] == [False] * 7 + [True] * 4


def test_layers_share_their_buffers(plan):
    # Those that live during attention, and one for the MLP.
    assert sum(plan.buffer_widths[1:]) <= 3 * 72 + 2 * 36 + 18 + 200
    assert max(plan.buffer_widths[1:]) == 200
