"""Tiny random Gemma 3 and Gemma 4 checkpoints that take images, with transformers as their oracle."""

import copy
import re
from dataclasses import dataclass, field
from functools import partial

import gguf
import numpy as np
import torch
import transformers
from tokenizers import AddedToken, processors

from support.models.checkpoints import SIZES, _tokenizer, randomize
from support.models.vision import Original
from support.weights.gguf_files import package_file

SLIDING, FULL = "sliding_attention", "full_attention"
TOKENS_3 = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TOKENS_4 = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
TOKENS_4 |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>", "video_token": "<|video|>"}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The window is shorter than an image.
TEXT = SIZES["llama"] | {"head_dim": 16, "sliding_window": 6, "layer_types": [SLIDING, FULL]}
TEXT_3 = TEXT | {"query_pre_attn_scalar": 16, "num_hidden_layers": 7, "layer_types": [*[SLIDING] * 5, FULL, SLIDING]}
TEXT_4 = TEXT | {"global_head_dim": 32, "final_logit_softcapping": 7.0, "hidden_size_per_layer_input": 0}
TEXT_4 |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
E2B = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_bidirectional_attention": None}
TWO_WAY = {"use_bidirectional_attention": "vision", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
TOWER_4 = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 210}
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 15,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.3,
}


@dataclass
class Gemma(Original):
    options: dict = field(default_factory=dict)  # Gemma 3's processor overrules its own pan-and-scan settings.

    def inputs(self, text, images):
        return super().inputs(text, images, **self.options)

    def generate(self, inputs, **options):
        if self.model.config.model_type == "gemma4_unified":
            # Only with this cache does that class use Gemma 4's masks, which are causal in blocks without a window.
            options |= {"cache_implementation": "static", "disable_compile": True}
        return super().generate(inputs, **options)

    def chat_inputs(self, chat):
        made = self.processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return dict(made)


def _tokenizer_with(roles, placeholder):
    """As in Gemma's own, a run of line breaks is one token."""
    made = copy.deepcopy(_tokenizer())
    made.add_tokens([AddedToken("\n" * count, normalized=False) for count in (2, 3, 4)])
    made.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": list(roles.values())})
    backend = made.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "pad_token": "<pad>"},
        extra_special_tokens=roles,
        chat_template=TEMPLATE.replace("PLACEHOLDER", roles[placeholder]),
    )


def _ids(tokenizer):
    return {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": tokenizer.pad_token_id}


@torch.no_grad()
def _randomized(config):
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.config.hidden_size = 64  # What `randomize` scales by.
    randomize(model, 0)
    del model.config.hidden_size
    seeded = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.copy_((0.8 + torch.rand((), generator=seeded)) * (1 if name.endswith("_max") else -0.9))
        elif name.endswith(("std_bias", "std_scale", "layer_scalar")):
            tensor.copy_((0.6 + torch.rand(tensor.shape, generator=seeded)) * (4 if "bias" in name else 1))
        elif name.endswith("mm_input_projection_weight"):
            tensor.copy_(tensor.half())  # llama.cpp's converter rounds it so in any file.
        elif name.endswith("q_norm.weight"):
            tensor.mul_(0.25)  # With more, one key would take all attention.
        if config.model_type == "gemma3" and name.endswith("norm.weight") and "vision_tower" not in name:
            tensor.sub_(1)  # These norms add 1 to their weights.
    # Like a trained model, it does not write the tokens that stand for media.
    model.get_input_embeddings().weight[config.text_config.pad_token_id + 1 :] *= 0.1
    return model


def gemma3(folder, text=None, vision=None, images=None, rows=16):
    tokenizer, vision = _tokenizer_with(TOKENS_3, "boi_token"), TOWER | {"image_size": 32} | (vision or {})
    config = transformers.Gemma3Config(
        text_config=TEXT_3 | _ids(tokenizer) | (text or {}),
        vision_config=vision | {"vision_use_head": False},
        mm_tokens_per_image=rows,
        **{f"{role}_index": getattr(tokenizer, f"{role}_id") for role in TOKENS_3},
    )
    size = {"height": vision["image_size"], "width": vision["image_size"]}
    pixels = transformers.Gemma3ImageProcessorPil(size=size, **images or {})
    processor = transformers.Gemma3Processor(pixels, tokenizer, tokenizer.chat_template, image_seq_length=rows)
    model = _randomized(config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Gemma(model, processor, {key: value for key, value in (images or {}).items() if key in PAN_AND_SCAN})


class _ImagesOnly(transformers.Gemma4Processor):
    """Its part for video needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


def gemma4(folder, text=E2B, vision=None, images=None, model_type="gemma4"):
    tokenizer, images = _tokenizer_with(TOKENS_4, "image_token"), {"max_soft_tokens": 70} | (images or {})
    if model_type == "gemma4":
        vision, audio = TOWER_4 | (vision or {}), None
        text = {"vocab_size_per_layer_input": len(tokenizer)} | text
    else:
        vision = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70} | (vision or {})
        audio = {}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=TEXT_4 | _ids(tokenizer) | text,
        vision_config=vision,
        audio_config=audio,
        **{f"{role}_id": getattr(tokenizer, f"{role}_id") for role in TOKENS_4 if role != "eoa_token"},
    )
    model = _randomized(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    patch, pool = vision["patch_size"], vision.get("pooling_kernel_size", 3)
    pixels = transformers.Gemma4ImageProcessorPil(patch_size=patch, pooling_kernel_size=pool, **images)
    pixels.save_pretrained(folder)
    if model_type != "gemma4":  # Its own processor needs torchvision, and only joins blocks of patches into one.
        pixels = transformers.Gemma4ImageProcessorPil(patch_size=patch * pool, pooling_kernel_size=1, **images)
    return Gemma(model, _ImagesOnly(None, pixels, tokenizer, None, tokenizer.chat_template))


# These have only settings that llama.cpp's files can hold.
AS_PUBLISHED = {
    "gemma3": gemma3,
    "gemma4-e2b": partial(gemma4, vision={"use_clipped_linears": True, "num_hidden_layers": 3}),
    "gemma4-experts": partial(gemma4, text=TWO_WAY | EXPERTS, vision={"standardize": True}),
    "gemma4_unified": partial(gemma4, text=TWO_WAY, model_type="gemma4_unified"),
}

_MMPROJ_NAMES = {
    r"model\.vision_tower\.(vision_model\.)?(embeddings\.)?": "v.",
    r"encoder\.layers": "blk",
    r"(patch|position)_embedding": r"\1_embd",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"layer_norm(\d)": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    "post_layernorm": "post_ln",
    r"model\.multi_modal_projector\.mm_": "mm.",
    "projection_weight": "projection.weight",
}


def gemma3_mmproj(path, original, *, name=None, kind=gguf.GGMLQuantizationType.F32, change=None, **keys):
    """Gemma 3's tower as llama.cpp lays it out. `keys` replace those under `clip.`, and `change` edits the tensors."""
    vision, tensors = original.model.config.vision_config, {}
    for theirs, tensor in original.model.state_dict().items():
        for pattern, replacement in _MMPROJ_NAMES.items():
            theirs = re.sub(pattern, replacement, theirs)
        if theirs.startswith(("v.", "mm.")):
            tensors[theirs] = tensor.numpy() + ("soft_emb_norm" in theirs)
    values = {
        "has_vision_encoder": True,
        "projector_type": "gemma3",
        "use_gelu": True,
        "vision.projection_dim": original.model.config.text_config.hidden_size,
        "vision.image_size": vision.image_size,
        "vision.patch_size": vision.patch_size,
        "vision.embedding_length": vision.hidden_size,
        "vision.attention.head_count": vision.num_attention_heads,
        "vision.attention.layer_norm_epsilon": vision.layer_norm_eps,
        "vision.projector.scale_factor": 2,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }

    def fill(writer):
        if name:
            writer.add_name(name)
        for key, value in (values | keys).items():
            writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value))
        for key, tensor in (change(tensors) if change else tensors).items():
            own = kind if ".blk." in key and tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(key, gguf.quantize(np.ascontiguousarray(tensor), own), raw_dtype=own)

    return package_file(path, fill, "clip")
