"""Multi-token prediction (MTP) layers, which follow the last block. The next token does not depend on them."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.decoder import Sizes
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import ModelFileError


def leave_out(tensor_map: TensorMap, config: Config, sizes: Sizes) -> None:
    count = int(config.with_aliases(num_mtp_layers="num_nextn_predict_layers").number("num_nextn_predict_layers", 1))
    tensor_map.left_out += tuple(f"model.layers.{sizes.layers + index}." for index in range(min(count, sizes.layers)))


def main_block_count(hparams: HParams, weights: Weights) -> int:
    """llama.cpp's files count the MTP layers among the blocks. Their tensors are skipped."""
    count, extra = hparams.block_count, int(hparams.number("nextn_predict_layers", 0))
    if not 0 <= extra < count:
        raise ModelFileError(f"The model's nextn_predict_layers is {extra}, and it has {count} blocks.")
    skipped = {("blk", str(index)) for index in range(count - extra, count)}
    weights.folded.update(name for name in weights.tensors if tuple(name.split(".")[:2]) in skipped)
    return count - extra
