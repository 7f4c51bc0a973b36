"""A vision transformer's blocks for images with padding, which some queries must not see.

Each head of Q and of K gets one more value, from two columns of the features. Their product is the mask.
"""

import math

from nspeed.convert.blocks import mlp
from nspeed.convert.shape import Shape, Weights
from nspeed.convert.towers import vision_norm
from nspeed.ir import Builder, Value


def gate(weights: Weights, name: str) -> float:
    """The factor that a learned gate gives, or 1 if there is none."""
    return math.tanh(weights.fold(name, 1)[0]) if name in weights else 1.0


def masked_block(g: Builder, x: Value, masks: list[Value], block: Weights, shape: Shape) -> Value:
    heads = shape.count("nspeed.vision.head_count")
    head_dim = block.outputs("attn_q") // heads

    def with_mask(value: Value, mask: Value) -> Value:
        return g.concat([part for head in g.split(value, [head_dim] * heads) for part in (head, mask)])

    normed = vision_norm(g, x, block, "attn_norm", shape)
    q, k, v = (g.linear(normed, *block[f"attn_{part}"]) for part in "qkv")
    q, k = with_mask(q, masks[0]), with_mask(k, masks[1])
    mixed = g.attention(q, k, v, heads=heads, kv_heads=heads, scale=head_dim**-0.5, causal=False)
    x = x + g.scale(g.linear(mixed, *block["attn_output"]), gate(block, "attn_opening"))
    fed = mlp(g, vision_norm(g, x, block, "ffn_norm", shape), block, shape.text("nspeed.vision.activation", "gelu"))
    return x + g.scale(fed, gate(block, "ffn_opening"))
