"""What the families that see or hear share: a text model of any family inside, and vision transformers.

Each head of Q and of K gets one more value, from two columns of the features. Their product is the mask.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.families import TOWERS_KEY, layout_for
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import joint_gated_mlp, mlp
from nspeed.convert.tensor_map import AnyOf, Computed, Layers, Source, TensorMap
from nspeed.convert.tensors import Arrangement, CheckpointTensor
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value

VISION_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
CLIP = {**VISION_SIZES, "image_size": 224, "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
SIGLIP = {**CLIP, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


def text_layout(family: str, text: Config, module: str) -> TensorMap:
    """The layout of the text model that a checkpoint holds as `module`. `family` builds the towers."""
    text = text.with_defaults(model_type="llama")
    layout = layout_for(text)
    if "token_embd.weight" not in layout.tensors or layout.embedding_copies or TOWERS_KEY in layout.metadata:
        text.refuse("model_type", "the text model must be a plain decoder")
    inner = (f"{module}.", f"{module}.model.", f"model.{module}.", f"model.{module}.{layout.base_prefix}")
    layout.other_prefixes = (*inner, "model.")
    layout.base_prefix = f"{module}.{layout.base_prefix}"
    return with_towers(layout, family)


def with_towers(layout: TensorMap, family: str) -> TensorMap:
    layout.buffers += ("embeddings.position_ids",)
    layout.set_keys({TOWERS_KEY: family})
    return layout


def reshaped(*shape: int) -> Arrangement:
    def arrange(tensor: CheckpointTensor) -> Tensor:
        return Tensor(shape, lambda start, stop: tensor.read().reshape(shape)[start:stop])

    return arrange


@dataclass(frozen=True)
class Vit:
    """A vision transformer's config, and the names that it may have in a checkpoint."""

    config: Config
    layout: TensorMap
    prefixes: tuple[str, ...]

    @property
    def width(self) -> int:
        return self.config.count("hidden_size")

    @property
    def depth(self) -> int:
        return self.config.count("num_hidden_layers")

    @property
    def patches(self) -> int:
        return (self.config.count("image_size") // self.config.count("patch_size")) ** 2

    def source(self, name: str, *shape: int) -> AnyOf:
        return AnyOf(tuple(Source(prefix + name, shape) for prefix in self.prefixes))

    def layer(self, name: str, source: str, *shape: int, bias: bool = True) -> None:
        self.layout.tensors[f"v.{name}.weight"] = self.source(f"{source}.weight", *shape)
        if bias:
            self.layout.tensors[f"v.{name}.bias"] = self.source(f"{source}.bias", shape[0])

    def leave_out(self, *names: str) -> None:
        starts = (base + prefix for base in ("", "model.", self.layout.base_prefix) for prefix in self.prefixes)
        self.layout.left_out += tuple(start + name for start in starts for name in names)

    def begin(self, patches: str, blocks: str, used: int, *, bias: bool) -> None:
        """Declare the sizes and the patches' convolution, as a matrix. The blocks after `used` are left out."""
        config, width, patch = self.config, self.width, self.config.count("patch_size")
        config.require("num_channels", 3)
        config.require_multiple("hidden_size", width, of=config.count("num_attention_heads"))
        if not self.patches:
            config.refuse("patch_size", "that is more than image_size")
        if self.depth > 1024:
            config.refuse("num_hidden_layers", "the limit is 1024")
        self.layer("patch_embd", patches, width, bias=bias)
        ways = self.source(f"{patches}.weight", width, 3, patch, patch).options
        flat = [replace(way, arrange=reshaped(width, 3 * patch**2)) for way in ways if isinstance(way, Source)]
        self.layout.tensors["v.patch_embd.weight"] = AnyOf(tuple(flat))
        self.leave_out(*(f"{blocks}.{index}." for index in range(used, self.depth)))
        self.layout.set_keys(
            {
                "nspeed.vision.head_count": config.count("num_attention_heads"),
                "nspeed.vision.layer_norm_epsilon": config.number("layer_norm_eps"),
                "nspeed.vision.activation": config.activation("hidden_act", "gelu"),
            }
        )

    def class_positions(self, table: AnyOf, token: AnyOf, *bias: AnyOf) -> None:
        """The class token is a patch of zeros, whose position's row makes up the rest."""

        def combine(rows: Floats, vector: Floats, offset: Floats | float = 0) -> Floats:
            rows = rows.reshape(-1, self.width).copy()
            rows[0] += vector.ravel() - offset
            return rows

        shape = (self.patches + 1, self.width)
        self.layout.tensors["v.position_embd.weight"] = Computed((table, token, *bias), shape, combine)

    def clip_layers(self, used: int, *, has_class: bool, final_norm: bool) -> None:
        """CLIP's, or without a class token SigLIP's."""
        width, inner = self.width, self.config.count("intermediate_size")
        self.begin("embeddings.patch_embedding", "encoder.layers", used, bias=not has_class)
        if has_class:
            table = self.source("embeddings.position_embedding.weight", self.patches + 1, width)
            self.class_positions(table, self.source("embeddings.class_embedding", width))
            self.layer("pre_ln", "pre_layrnorm", width)
        else:
            self.layer("position_embd", "embeddings.position_embedding", self.patches, width, bias=False)
        for index in range(used):
            name, source = f"blk.{index}", f"encoder.layers.{index}"
            self.layer(f"{name}.attn_norm", f"{source}.layer_norm1", width)
            for ours, theirs in (("q", "q"), ("k", "k"), ("v", "v"), ("output", "out")):
                self.layer(f"{name}.attn_{ours}", f"{source}.self_attn.{theirs}_proj", width, width)
            self.layer(f"{name}.ffn_norm", f"{source}.layer_norm2", width)
            self.layer(f"{name}.ffn_up", f"{source}.mlp.fc1", inner, width)
            self.layer(f"{name}.ffn_down", f"{source}.mlp.fc2", width, inner)
        if final_norm:
            self.layer("post_ln", "post_layernorm", width)
        else:
            self.leave_out("post_layernorm.")
        self.leave_out("head.")


def projector_layers(layout: TensorMap, sources: list[str], inputs: int, *, bias: bool) -> None:
    """Linear layers from the tower's width to that of the token table."""
    table = layout.tensors["token_embd.weight"]
    assert isinstance(table, Source)
    for index, source in enumerate(sources):
        Layers(layout.tensors).linear(
            f"mm.{index}", source, table.shape[1] if index else inputs, table.shape[1], bias=bias
        )


def vision_norm(g: Builder, x: Value, weights: Weights, name: str, shape: HParams) -> Value:
    """The norm of this name, if the model has it."""
    if name not in weights:
        return x
    return g.layer_norm(x, *weights[name], eps=shape.number("nspeed.vision.layer_norm_epsilon"))


def vision_states(g: Builder, shape: HParams, weights: Weights) -> list[Value]:
    """What a vision transformer makes of the rows of patches, before its first block and after each."""
    heads, activation = shape.count("nspeed.vision.head_count"), shape.text("nspeed.vision.activation", "gelu")
    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    positions = g.embed(g.positions, weights["v.position_embd"].weight)
    x = g.linear(g.features(inputs), *weights["v.patch_embd"]) + positions
    states = [x := vision_norm(g, x, weights, "v.pre_ln", shape)]
    for block in weights.blocks_with("attn_q", "v.blk"):
        normed = vision_norm(g, x, block, "attn_norm", shape)
        q, k, v = (g.linear(normed, *block[f"attn_{part}"]) for part in "qkv")
        mixed = g.attention(q, k, v, heads=heads, kv_heads=heads, scale=(width // heads) ** -0.5, causal=False)
        x = x + g.linear(mixed, *block["attn_output"])
        feed_forward = joint_gated_mlp if shape.flag("nspeed.vision.gated", False) else mlp
        states.append(x := x + feed_forward(g, vision_norm(g, x, block, "ffn_norm", shape), block, activation))
    return states


def project(g: Builder, x: Value, shape: HParams, weights: Weights) -> Value:
    x, index = g.linear(x, *weights["mm.0"]), 1
    while f"mm.{index}" in weights:
        x = g.linear(g.activation(x, shape.text("nspeed.projector.activation", "gelu")), *weights[f"mm.{index}"])
        index += 1
    return x


def chosen_layers(config: Config, default: int, count: int) -> list[int]:
    """`vision_feature_layer` as numbers from 0 among `count` states."""
    given = config.values["vision_feature_layer"] if config.has("vision_feature_layer") else default
    layers = given if isinstance(given, list) else [given]
    if not layers or not all(type(layer) is int and -count <= layer < count for layer in layers):
        config.refuse("vision_feature_layer", f"the tower has {count} states to choose from")
    return [int(layer) for layer in np.mod(layers, count)]


def gate(weights: Weights, name: str) -> float:
    """The factor that a learned gate gives, or 1 if there is none."""
    return math.tanh(weights.fold(name, 1)[0]) if name in weights else 1.0


def masked_block(g: Builder, x: Value, masks: list[Value], block: Weights, shape: HParams) -> Value:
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
