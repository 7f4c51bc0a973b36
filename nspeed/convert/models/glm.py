"""GLM-4 as transformers lays it out (glm-4-9b-hf, GLM-Edge): ChatGLM's arithmetic under Llama's names."""

from nspeed.convert.config import Config
from nspeed.convert.models import glm4
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = "chatglm"


def mapping(config: Config) -> TensorMap:
    config.require("hidden_act", "silu")
    return glm4.glm_map(ARCHITECTURE, config)
