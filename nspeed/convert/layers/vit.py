"""Vision transformers (CLIP, SigLIP and their like), and the projectors from a tower to a text model."""

from dataclasses import dataclass

from nspeed.convert.config import Config
from nspeed.convert.hparams import TOWERS_KEY, HParams, Weights
from nspeed.convert.layers import attention, mlp
from nspeed.convert.layers.mlp import FeedForward
from nspeed.convert.tensor_map import AnyOf, Computed, Source, TensorMap
from nspeed.convert.tensors import Arrangement, as_stored
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value

VISION_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
CLIP = {**VISION_SIZES, "image_size": 224, "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
SIGLIP = {**CLIP, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


def with_towers(tensor_map: TensorMap, towers: str) -> TensorMap:
    """Note in the file which family builds its towers. `towers` is that family's `TOWERS`."""
    tensor_map.buffers += ("embeddings.position_ids",)
    tensor_map.set_keys({TOWERS_KEY: towers})
    return tensor_map


def reshaped(*shape: int) -> Arrangement:
    return lambda tensor: Tensor(shape, lambda start, stop: tensor.read().reshape(shape)[start:stop])


@dataclass(frozen=True)
class Vit:
    """A vision transformer's config, and the names that it may have in a checkpoint."""

    config: Config
    tensor_map: TensorMap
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

    def source(self, name: str, *shape: int, arrange: Arrangement = as_stored) -> AnyOf:
        return AnyOf(tuple(Source(prefix + name, shape, arrange) for prefix in self.prefixes))

    def layer(self, name: str, source: str, *shape: int, bias: bool = True) -> None:
        self.tensor_map[f"v.{name}.weight"] = self.source(f"{source}.weight", *shape)
        if bias:
            self.tensor_map[f"v.{name}.bias"] = self.source(f"{source}.bias", shape[0])

    def leave_out(self, *names: str) -> None:
        starts = (base + prefix for base in ("", "model.", self.tensor_map.base_prefix) for prefix in self.prefixes)
        self.tensor_map.left_out += tuple(start + name for start in starts for name in names)

    def map_stem(self, patches: str, blocks: str, used: int, *, bias: bool) -> None:
        """Declare the sizes and the patches' convolution, as a matrix. The blocks after `used` are left out."""
        config, width, patch = self.config, self.width, self.config.count("patch_size")
        config.require("num_channels", 3)
        config.require_multiple("hidden_size", width, of=config.count("num_attention_heads"))
        if not self.patches:
            config.refuse("patch_size", "that is more than image_size")
        if self.depth > 1024:
            config.refuse("num_hidden_layers", "the limit is 1024")
        self.layer("patch_embd", patches, width, bias=bias)
        flat = reshaped(width, 3 * patch**2)
        self.tensor_map["v.patch_embd.weight"] = self.source(f"{patches}.weight", width, 3, patch, patch, arrange=flat)
        self.leave_out(*(f"{blocks}.{index}." for index in range(used, self.depth)))
        self.tensor_map.set_keys(
            {
                "nspeed.vision.head_count": config.count("num_attention_heads"),
                "nspeed.vision.layer_norm_epsilon": config.number("layer_norm_eps"),
                "nspeed.vision.activation": config.activation("hidden_act", "gelu"),
            }
        )

    def class_positions(self, table: AnyOf, token: AnyOf, *bias: AnyOf) -> None:
        """The class token goes in as a patch of zeros, so its embedding is folded into the first position's row."""

        def combine(rows: Floats, vector: Floats, offset: Floats | float = 0) -> Floats:
            rows = rows.reshape(-1, self.width).copy()
            rows[0] += vector.ravel() - offset
            return rows

        shape = (self.patches + 1, self.width)
        self.tensor_map["v.position_embd.weight"] = Computed((table, token, *bias), shape, combine)

    def block(self, name: str, source: str, norms: tuple[str, str], output: str, *, attn_bias: bool) -> None:
        """`norms` and `output` are the checkpoint's names for the two norms and for the output projection."""
        width, inner = self.width, self.config.count("intermediate_size")
        self.layer(f"{name}.attn_norm", f"{source}.{norms[0]}", width)
        for ours, theirs in (("q", "q"), ("k", "k"), ("v", "v"), ("output", output)):
            self.layer(f"{name}.attn_{ours}", f"{source}.self_attn.{theirs}_proj", width, width, bias=attn_bias)
        self.layer(f"{name}.ffn_norm", f"{source}.{norms[1]}", width)
        self.layer(f"{name}.ffn_up", f"{source}.mlp.fc1", inner, width)
        self.layer(f"{name}.ffn_down", f"{source}.mlp.fc2", width, inner)

    def map_clip(self, used: int, *, has_class: bool, final_norm: bool) -> None:
        """Declare the first `used` blocks of a CLIP tower, or of a SigLIP tower if it has no class token."""
        width = self.width
        self.map_stem("embeddings.patch_embedding", "encoder.layers", used, bias=not has_class)
        if has_class:
            table = self.source("embeddings.position_embedding.weight", self.patches + 1, width)
            self.class_positions(table, self.source("embeddings.class_embedding", width))
            self.layer("pre_ln", "pre_layrnorm", width)
        else:
            self.layer("position_embd", "embeddings.position_embedding", self.patches, width, bias=False)
        for index in range(used):
            self.block(f"blk.{index}", f"encoder.layers.{index}", ("layer_norm1", "layer_norm2"), "out", attn_bias=True)
        if final_norm:
            self.layer("post_ln", "post_layernorm", width)
        else:
            self.leave_out("post_layernorm.")
        self.leave_out("head.")


def map_projector(tensor_map: TensorMap, sources: list[str], inputs: int, *, bias: bool) -> None:
    """Linear layers from the tower's width to that of the token embedding."""
    table = tensor_map.tensors["token_embd.weight"]
    assert isinstance(table, Source)
    for index, source in enumerate(sources):
        tensor_map.linear(f"mm.{index}", source, table.shape[1] if index else inputs, table.shape[1], bias=bias)


def vision_norm(g: Builder, x: Value, weights: Weights, name: str, hparams: HParams) -> Value:
    """The norm of this name, if the model has it."""
    if name not in weights:
        return x
    return g.layer_norm(x, *weights[name], eps=hparams.number("nspeed.vision.layer_norm_epsilon"))


def vision_states(g: Builder, hparams: HParams, weights: Weights, feed_forward: FeedForward = mlp.plain) -> list[Value]:
    """A vision transformer's hidden states for the patches of an image: before its first block, and after each."""
    heads = hparams.count("nspeed.vision.head_count")
    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    positions = g.embed(g.positions, weights["v.position_embd"].weight)
    x = g.linear(g.features(inputs), *weights["v.patch_embd"]) + positions
    states = [x := vision_norm(g, x, weights, "v.pre_ln", hparams)]
    for block in weights.blocks_with("attn_q", "v.blk"):
        qkv = attention.project_separately(g, vision_norm(g, x, block, "attn_norm", hparams), block)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=(width // heads) ** -0.5, causal=False)
        x = x + g.linear(mixed, *block["attn_output"])
        states.append(x := x + vision_mlp(g, x, block, hparams, feed_forward))
    return states


def project(g: Builder, x: Value, hparams: HParams, weights: Weights) -> Value:
    x, index = g.linear(x, *weights["mm.0"]), 1
    while f"mm.{index}" in weights:
        x = g.linear(g.activation(x, hparams.text("nspeed.projector.activation", "gelu")), *weights[f"mm.{index}"])
        index += 1
    return x


def masked_attention(g: Builder, x: Value, masks: list[Value], block: Weights, hparams: HParams) -> Value:
    """Bidirectional attention with a padding mask, from its norm to its output projection.

    The attention op takes no mask. So each head of Q and of K gets one more dimension, from the two columns in `masks`,
    and their product adds the mask to the scores.
    """
    heads = hparams.count("nspeed.vision.head_count")
    head_dim = block.outputs("attn_q") // heads

    def with_mask(value: Value, mask: Value) -> Value:
        return g.concat([part for head in g.split(value, [head_dim] * heads) for part in (head, mask)])

    q, k, v = attention.project_separately(g, vision_norm(g, x, block, "attn_norm", hparams), block)
    q, k = with_mask(q, masks[0]), with_mask(k, masks[1])
    mixed = g.attention(q, k, v, heads=heads, kv_heads=heads, scale=head_dim**-0.5, causal=False)
    return g.linear(mixed, *block["attn_output"])


def vision_mlp(g: Builder, x: Value, block: Weights, hparams: HParams, kind: FeedForward = mlp.plain) -> Value:
    """A block's MLP, with the norm before it."""
    activation = hparams.text("nspeed.vision.activation", "gelu")
    return kind(g, vision_norm(g, x, block, "ffn_norm", hparams), block, activation)
