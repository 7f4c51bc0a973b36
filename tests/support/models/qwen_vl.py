"""Tiny random checkpoints of Qwen3-VL and Qwen3.5 with their towers, and transformers as their oracle."""

import copy
import json

import transformers

from support.models.checkpoints import SIZES, VOCAB_SIZE, _tokenizer, randomize
from support.models.gated_delta import EXPERTS, HYBRID, settled, with_mtp
from support.models.vision import Original

EXTRA_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
IMAGE_TOKEN = VOCAB_SIZE
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}" + IMAGE + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
}
# With so low a base, even the last pair turns enough to show which coordinate it has.
ROPE = {"rope_type": "default", "rope_theta": 20.0, "mrope_interleaved": True}
_PLAIN = SIZES["llama"] | {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "rope_parameters": ROPE | {"mrope_section": [4, 2, 2]},
}
_HYBRID = HYBRID | {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
TEXTS = {
    "qwen3_vl": _PLAIN,
    "qwen3_vl_moe": _PLAIN | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | EXPERTS,
}


class _Processor(transformers.Qwen3VLProcessor):
    """It may lack the part for video, which needs torchvision."""

    def check_argument_for_proper_class(self, *_):
        pass


def write(folder, model_type="qwen3_vl", *, text=None, tower=None, images=None, tied=False):
    tokens = {"vocab_size": VOCAB_SIZE + len(EXTRA_TOKENS), "bos_token_id": 0, "eos_token_id": 0}
    tower = TOWER | ({"deepstack_visual_indexes": []} if "3_5" in model_type else {}) | (tower or {})
    names = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=copy.deepcopy(TEXTS[model_type] | tokens | {"tie_word_embeddings": tied} | (text or {})),
        vision_config=tower,
        tie_word_embeddings=tied,
        **{name: IMAGE_TOKEN + number for number, name in enumerate(names)},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.config.hidden_size = 64  # What `randomize` scales by.
    randomize(model, 0)
    del model.config.hidden_size
    model.save_pretrained(folder)
    if "3_5" in model_type:
        model = type(model).from_pretrained(with_mtp(settled(folder)))

    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.add_special_tokens({"additional_special_tokens": EXTRA_TOKENS})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    settings = {
        "size": {"shortest_edge": 256, "longest_edge": 2000},
        "patch_size": tower["patch_size"],
        "merge_size": config.vision_config.spatial_merge_size,
        "temporal_patch_size": config.vision_config.temporal_patch_size,
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
        **(images or {}),
    }
    classes = {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | classes))
    processor = _Processor(transformers.Qwen2VLImageProcessorPil(**settings), tokenizer, chat_template=TEMPLATE)
    return Original(model.eval(), processor)
