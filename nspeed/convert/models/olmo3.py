"""OLMo 3: OLMo 2 in which three blocks in four have a sliding window. Only the others scale their RoPE."""

from nspeed.convert.config import Config
from nspeed.convert.layers import rope, sliding_window
from nspeed.convert.models import olmo2
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = olmo2.ARCHITECTURE
_BASE = 500000.0


def mapping(config: Config) -> TensorMap:
    _check_shared_rope(config)
    tensor_map = olmo2.post_norm_map(config, rope.whole_head_settings(config, base=_BASE, layer_type="full_attention"))
    local = rope.whole_head_settings(config.without("rope_theta"), base=_BASE, layer_type="sliding_attention")
    rope.map_sliding_rope(tensor_map, local)
    sliding_window.set_keys(tensor_map, config.with_defaults(sliding_window=4096), period=olmo2.WINDOW_PERIOD)
    return tensor_map


def _check_shared_rope(config: Config) -> None:
    """Of settings that name no type of layer, transformers gives some to one type only, and passes over others."""
    parameters = config.section("rope_parameters")
    if parameters.has("sliding_attention"):
        return
    reason = "it is not clear which layers that is for. Give rope_parameters for full_attention and sliding_attention"
    for section in (config, parameters):
        if section.positive("rope_theta", _BASE) != _BASE:
            section.refuse("rope_theta", reason)
    for key in ("rope_type", "type"):
        if parameters.text(key, "default") != "default":
            parameters.refuse(key, reason)
