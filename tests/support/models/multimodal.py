"""Tiny random checkpoints of Llama 3.2 Vision and Phi-4-multimodal, with transformers as their oracle."""

import copy
import json
import math
import re
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import ImageOps
from safetensors.torch import load_file, save_file

from support.models.checkpoints import SIZES, VOCAB_SIZE, _tokenizer, randomize
from support.models.vision import Original

IMAGE, SOUND = "<|endoftext10|>", "<|endoftext11|>"
CROP, PATCH = 48, 6
ADAPTERS = {"vision": (8, 16), "speech": (12, 6)}  # The rank and alpha of each.
_TEXT = SIZES["llama"] | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
# Like the published ones, the first reads parts and writes BOS, and the second reads only text.
_MLLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}. "
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_PHI_TEMPLATE = "{% for m in messages %}{{ '<' + m.role + '>' + m.content + '<end>' }}{% endfor %}<assistant>"


def sound(seed, seconds=1.3):
    times = np.arange(int(seconds * 16000)) / 16000
    noise = np.random.default_rng(seed).normal(0, 0.05, len(times)) * (1.1 + np.sin(7 * times))
    return (noise + 0.3 * np.sin(2000 * (seed + times) * times)).astype(np.float32)


def _with_tokens(*tokens):
    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens)})
    return tokenizer


def mllama(folder):
    vision = {"hidden_size": 48, "intermediate_size": 80, "attention_heads": 2, "image_size": 24, "patch_size": 6}
    vision |= {"num_hidden_layers": 3, "num_global_layers": 2, "intermediate_layers_indices": [0, 1], "norm_eps": 0.01}
    text = _TEXT | {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 4, "cross_attention_layers": [1, 3]}
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 32}
    text["rope_parameters"] = rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.MllamaConfig(
        vision_config=vision | {"vision_output_dim": 3 * 48}, text_config=text, image_token_index=VOCAB_SIZE
    )
    model = transformers.MllamaForConditionalGeneration(config)
    model.config.hidden_size = 64  # What `randomize` scales by.
    randomize(model, 0)
    images = transformers.MllamaImageProcessorPil(size={"height": 24, "width": 24})
    processor = transformers.MllamaProcessor(images, _with_tokens("<|image|>"), chat_template=_MLLAMA_TEMPLATE)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Original(model.eval(), processor)


def hd_inputs(image, most):
    """The dynamic HD transform in Pillow and PyTorch, since transformers has it only on torchvision."""
    columns, rows = (math.ceil(edge / CROP) for edge in image.size)
    if columns * rows > most:
        grids = [(c, r) for c in range(1, most + 1) for r in range(1, most + 1) if c * r <= most]
        off = {grid: abs(image.width / image.height - grid[0] / grid[1]) for grid in grids}
        closest = sorted((grid for grid in grids if off[grid] == min(off.values())), key=math.prod)
        columns, rows = [closest[0], *(g for g in closest if math.prod(image.size) > CROP**2 * math.prod(g) / 2)][-1]
    wide, high = columns * CROP, rows * CROP
    ratios = wide / image.width, high / image.height
    size = (wide, int(image.height * ratios[0])) if ratios[0] < ratios[1] else (int(image.width * ratios[1]), high)
    right, below = wide - size[0], high - size[1]
    image = ImageOps.expand(image.resize(size, 2), (0, 0, right, below), "white")
    values = (torch.tensor(np.array(image)).permute(2, 0, 1) / 255 - 0.5) / 0.5
    mask, side = torch.zeros(high // PATCH, wide // PATCH), CROP // PATCH
    mask[: high // PATCH - below // PATCH, : wide // PATCH - right // PATCH] = 1
    small = torch.nn.functional.interpolate(values[None], (CROP, CROP), mode="bicubic")[0]
    crops = [crop for strip in values.split(CROP, 1) for crop in strip.split(CROP, 2)]
    masks = [crop for strip in mask.split(side, 0) for crop in strip.split(side, 1)]
    count = mask[::2, ::2].sum() + mask[::2, 0].sum() + 1 + side // 2 * (side // 2 + 1)
    return torch.stack([small, *crops]), torch.stack([torch.ones(side, side), *masks]), [high, wide], int(count)


@dataclass
class Phi:
    """`modes` has the model by its adapter, which is merged into it."""

    modes: dict
    tokenizer: object
    crops = 6

    def run(self, text, images=(), sounds=(), **options):
        """The prompt's ids, the new tokens, and their log-probabilities."""
        inputs, counts = {}, {}
        if images:
            crops, masks, sizes, counts[IMAGE] = zip(*(hd_inputs(one, self.crops) for one in images), strict=True)
            inputs["image_pixel_values"] = torch.nn.utils.rnn.pad_sequence(crops, True)
            inputs["image_attention_mask"] = torch.nn.utils.rnn.pad_sequence(masks, True, 1)
            inputs["image_sizes"] = torch.tensor(sizes)
        if sounds:
            inputs |= transformers.Phi4MultimodalFeatureExtractor()(list(sounds), 16000, return_tensors="pt")
            counts[SOUND] = inputs["audio_embed_sizes"].tolist()
        for token, each in counts.items():
            first, *rest = text.split(token)
            text = first + "".join(token * count + after for count, after in zip(each, rest, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text)])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        model = self.modes["vision" if images else "speech" if sounds else None]
        return ids[0].tolist(), *Original(model, None).generate(inputs, **options)


@torch.no_grad()
def phi4(folder):
    """As transformers saves it, with the adapters in folders of their own."""
    vision = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision |= {"image_size": CROP, "crop_size": CROP, "patch_size": PATCH, "image_token_id": VOCAB_SIZE}
    audio = {"hidden_size": 32, "intermediate_size": 48, "num_blocks": 2, "num_attention_heads": 2}
    audio |= {"ext_pw_out_channel": 32, "depthwise_separable_out_channel": 32, "nemo_conv_channels": 16}
    audio |= {"bias_max_distance": 10, "audio_token_id": VOCAB_SIZE + 1}
    text = _TEXT | {"vocab_size": VOCAB_SIZE + 2, "max_position_embeddings": 1024, "partial_rotary_factor": 0.75}
    config = transformers.Phi4MultimodalConfig(vision_config=vision, audio_config=audio, **text | {"eos_token_id": [0]})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomize(model, 0)
    generator = torch.Generator().manual_seed(1)
    standard = model.model.embed_tokens_extend.audio_embed.encoder.encoder_embedding
    standard.global_mean.copy_(17 + torch.randn(80, generator=generator))
    standard.global_invstd.copy_(0.5 + torch.rand(80, generator=generator))
    model.save_pretrained(folder)
    tokenizer = _with_tokens(IMAGE, SOUND)
    tokenizer.chat_template = _PHI_TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"dynamic_hd": Phi.crops, "audio_compression_rate": 8}))

    modes = {None: model}
    for name, (rank, alpha) in ADAPTERS.items():
        modes[name], tensors = copy.deepcopy(model), {}
        for module, layer in modes[name].named_modules():
            if module.startswith("model.layers.") and isinstance(layer, torch.nn.Linear):
                shapes = (rank, layer.in_features), (layer.out_features, rank)
                a, b = (torch.randn(shape, generator=generator) / 7 for shape in shapes)
                layer.weight += alpha / rank * b @ a
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        (folder / f"{name}-lora").mkdir()
        save_file(tensors, folder / f"{name}-lora" / "adapter_model.safetensors")
        (folder / f"{name}-lora" / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": alpha}))
    return Phi(modes, tokenizer)


_MICROSOFT_NAMES = {
    r"(model\.layers\..*_proj)\.weight": r"\1.base_layer.weight",
    r"(feed_forward_\w+)\.gate_up_proj": r"\1.net.0.linear",
    r"(feed_forward_\w+)\.down_proj": r"\1.net.2",
    r"(encoders\..*)\.([qkv])_proj": r"\1.linear_\2",
    r"(encoders\..*)\.o_proj": r"\1.linear_out",
    "img_projection_up": "img_projection.0",
    "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN",
    "sub_img_feature_extensor": "sub_GN",
    "up_proj_for_(speech|vision)(_speech)?": r"audio_projection.\1.0",
    "down_proj_for_(speech|vision)(_speech)?": r"audio_projection.\1.2",
}


def microsoft_name(name):
    for pattern, replacement in _MICROSOFT_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_microsoft_publishes(folder):
    tensors = {microsoft_name(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    for name, (rank, alpha) in ADAPTERS.items():
        adapter = folder / f"{name}-lora" / "adapter_model.safetensors"
        tensors |= {key.replace(".weight", f".{name}.weight"): one.clone() for key, one in load_file(adapter).items()}
        config[f"{name}_lora"] = {"r": rank, "lora_alpha": alpha}
        adapter.unlink()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    audio = {"attention_dim": 32, "attention_heads": 2, "linear_units": 48, "num_blocks": 2, "causal": True}
    audio["nemo_conv_settings"] = {"conv_channels": 16}
    audio["relative_attention_bias_args"] = {"type": "t5", "t5_bias_max_distance": 10}
    config |= {"model_type": "phi4mm", "audio_processor": {"config": audio}}
    config["audio_config"] = {"audio_token_id": VOCAB_SIZE + 1}
    (folder / "config.json").write_text(json.dumps(config))
