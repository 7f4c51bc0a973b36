"""Multi-token prediction (MTP): one more block, which guesses the token after the next. No logit depends on it.

A file has it as its last block, as llama.cpp's do. Of several such layers only the first is kept.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import embeddings, norms
from nspeed.convert.layers.decoder import Sizes
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import Arrangement, as_stored
from nspeed.errors import ModelFileError
from nspeed.ir import Builder, Value

Blocks: TypeAlias = Callable[[Value, Iterable[Weights]], Value]  # Takes the residual stream through these blocks.

_COUNT = "nextn_predict_layers"
_PROJECTION, _NORMS = "nextn.eh_proj", ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")


def map_after_layers(tensor_map: TensorMap, config: Config, sizes: Sizes) -> list[Layers]:
    """DeepSeek's way, as further layers. Returns the block, if any, for the caller to declare as it does the others.

    Its copies of the embedding and the head are left out, as transformers does.
    """
    count = int(config.with_aliases(num_mtp_layers="num_nextn_predict_layers").number("num_nextn_predict_layers", 1))
    tensor_map.left_out += tuple(f"model.layers.{sizes.layers + index}." for index in range(min(count, sizes.layers)))
    source, names = f"layers.{sizes.layers}.", ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    return [_map(tensor_map, sizes, source, [source + name for name in names], as_stored)] if count else []


def map_module(tensor_map: TensorMap, sizes: Sizes, norm: Arrangement) -> Layers:
    """Qwen's way, as a module `mtp` that the config need not announce. Returns the block."""
    names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    return _map(tensor_map, sizes, "mtp.layers.0.", [f"mtp.{name}" for name in names], norm)


def _map(tensor_map: TensorMap, sizes: Sizes, block_source: str, sources: list[str], norm: Arrangement) -> Layers:
    part = tensor_map.mtp = TensorMap(tensor_map.architecture, base_prefix=tensor_map.base_prefix)
    part.set_keys({"block_count": sizes.layers + 1, _COUNT: 1})
    outer = Layers(part.tensors, f"blk.{sizes.layers}.")
    outer.linear(_PROJECTION, sources[0], 2 * sizes.width, sizes.width, bias=False)
    for name, source in zip(_NORMS, sources[1:], strict=True):
        outer.layer(name, source, (sizes.width,), arrange=norm)
    return Layers(part.tensors, outer.gguf_prefix, block_source)


def decoder_logits(g: Builder, hparams: HParams, weights: Weights, through: Blocks) -> Value:
    """A plain decoder, after an entry for its MTP layer if it has one. So this must be the first to use `g`."""
    blocks, extra = list(weights.blocks(hparams.block_count)), int(hparams.number(_COUNT, 0))
    if not 0 <= extra < len(blocks):
        raise ModelFileError(f"The model's {_COUNT} is {extra}, and it has {len(blocks)} blocks.")
    main, further = blocks[: len(blocks) - extra], blocks[len(blocks) - extra :]
    prefixes = tuple(block.prefix for block in further)
    weights.folded.update(name for name in weights.tensors if name.startswith(prefixes))
    if further and _PROJECTION in further[0]:
        _build_entry(g, further[0], hparams, weights, through)
    x = through(embeddings.embed_tokens(g, weights), main)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)


def _build_entry(g: Builder, block: Weights, hparams: HParams, weights: Weights, through: Blocks) -> None:
    """Where a file gives the layer its own embedding, last norm or head, that counts, as in llama.cpp."""
    enorm, hnorm, last_norm = _NORMS
    table = block["nextn.embed_tokens"] if "nextn.embed_tokens" in block else weights["token_embd"]
    token = norms.rms_norm(g, g.embed(g.tokens, table.weight), block[enorm], hparams)
    state = norms.rms_norm(g, g.extras(0, hparams.width), block[hnorm], hparams)
    x = through(g.linear(g.concat([token, state]), *block[_PROJECTION]), [block])
    x = norms.rms_norm(g, x, block[last_norm] if last_norm in block else weights["output_norm"], hparams)
    head = "nextn.shared_head_head"
    g.mtp(g.linear(x, *block[head]) if head in block else embeddings.lm_head(g, x, weights), x)
