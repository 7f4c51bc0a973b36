"""Tiny random image-to-text checkpoints, each with transformers' processor and model as its oracle."""

import copy
import json
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import processors

from support.models.checkpoints import SIZES, VOCAB_SIZE, _tokenizer, randomize

EXTRA_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
EXTRA_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
IMAGE_TOKEN = VOCAB_SIZE
TEXT = {"vocab_size": VOCAB_SIZE + len(EXTRA_TOKENS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
TOWER = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 24, "patch_size": 6}
SQUARE = {"size": {"shortest_edge": 26}, "crop_size": {"height": 24, "width": 24}}
# Like LLaVA 1.5's, it writes no BOS and passes over a message that is plain text.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}. "
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def picture(seed, width=50, height=37):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@dataclass
class Original:
    model: object
    processor: object

    def inputs(self, text, images, **options):
        return dict(self.processor(text=text, images=images, return_tensors="pt", **options))

    @torch.no_grad()
    def generate(self, inputs, **options):
        """The new tokens, and the log-probability of each if the search is greedy."""
        output = self.model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return tokens, [row[0].log_softmax(-1)[token].item() for row, token in zip(output.logits, tokens, strict=False)]


def tokenizer(closing=""):
    made = copy.deepcopy(_tokenizer())
    made.add_special_tokens({"additional_special_tokens": EXTRA_TOKENS})
    made.chat_template = None
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"<|endoftext|> $A {closing}".strip(), special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)]
    )
    return made


def _text_config(model_type="llama", **changes):
    return transformers.AutoConfig.for_model(model_type, **TEXT | SIZES.get(model_type, SIZES["llama"]) | changes)


def _saved(folder, model, processor):
    model.config.hidden_size = 64  # What `randomize` scales by.
    randomize(model, 0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Original(model.eval(), processor)


def llava(folder, tower="clip", text=None, images=None, **config):
    vision = transformers.AutoConfig.for_model(f"{tower}_vision_model", intermediate_size=80, **TOWER)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=_text_config(**text or {}), image_token_index=IMAGE_TOKEN, **config
    )
    images = images or transformers.CLIPImageProcessorPil(**SQUARE)
    processor = _llava_processor(images, config, class_rows=int(tower == "clip"))
    return _saved(folder, transformers.LlavaForConditionalGeneration(config), processor)


def _llava_processor(images, config, class_rows):
    return transformers.LlavaProcessor(
        images,
        tokenizer(),
        patch_size=TOWER["patch_size"],
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=class_rows,
        chat_template=TEMPLATE,
    )


def idefics3(folder, model_type="idefics3", **images):
    vision = {**TOWER, "intermediate_size": 80}
    config = transformers.AutoConfig.for_model(
        model_type, vision_config=vision, text_config=_text_config(), image_token_id=IMAGE_TOKEN, pad_token_id=1
    )
    sizes = {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 24}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes | images), tokenizer(), image_seq_len=4, chat_template=TEMPLATE
    )
    return _saved(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)


class _Git(Original):
    def inputs(self, text, images):
        """As GIT's documentation has it: the text without its closing token, and a clip as one more axis."""
        inputs = super().inputs(text, images)
        pixels = inputs["pixel_values"][None] if self.model.config.num_image_with_embedding else inputs["pixel_values"]
        return {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")} | {"pixel_values": pixels}


def git(folder, **config):
    sizes = {name: size for name, size in SIZES["llama"].items() if name != "num_key_value_heads"}
    settings = TEXT | sizes | {"eos_token_id": 2} | config
    config = transformers.GitConfig(vision_config={**TOWER, "intermediate_size": 80}, **settings)
    processor = transformers.GitProcessor(transformers.CLIPImageProcessorPil(**SQUARE), tokenizer("<|im_end|>"))
    return _Git(**vars(_saved(folder, transformers.GitForCausalLM(config), processor)))


@dataclass
class _Maira(Original):
    """The text model reads the embeddings that the backbone and the projector give."""

    backbone: object
    projector: object
    layer: int

    @torch.no_grad()
    def inputs(self, text, images):
        inputs = super().inputs(text, [self._stretched(image) for image in images])
        rows = self.projector(self.backbone(inputs.pop("pixel_values")).feature_maps[self.layer][:, 1:])
        embeddings = self.model.get_input_embeddings()(inputs["input_ids"])
        embeddings[inputs["input_ids"] == IMAGE_TOKEN] = rows.flatten(0, 1)
        return inputs | {"inputs_embeds": embeddings}

    @staticmethod
    def _stretched(image):
        grey = np.asarray(image.convert("L"), float)
        return Image.fromarray(((grey - grey.min()) / np.ptp(grey) * 255).astype(np.uint8))


def maira2(folder, text="llama", layers=3, layer=-1, **backbone):
    vision = transformers.Dinov2Config(**TOWER, reshape_hidden_states=False, **backbone)
    language = transformers.AutoModelForCausalLM.from_config(_text_config(text))
    steps = [torch.nn.Linear(48, 64)]
    for _ in range(layers - 1):
        steps += [torch.nn.GELU(), torch.nn.Linear(64, 64)]
    whole = torch.nn.ModuleDict({"language_model": language, "projector": torch.nn.Sequential(*steps)})
    whole["backbone"], whole.config = transformers.Dinov2Backbone(vision), language.config
    randomize(whole, 0)

    # transformers saves the backbone under its published names, which are not those that it holds.
    whole["backbone"].save_pretrained(folder)
    with transformers.modeling_utils.safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {f"vision_tower.{name}": file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    tensors |= language.state_dict(prefix="language_model.")
    tensors |= whole["projector"].state_dict(prefix="multi_modal_projector.layers.")
    save_file(tensors, folder / "model.safetensors")

    (folder / "config.json").unlink()
    processor = _llava_processor(transformers.BitImageProcessorPil(**SQUARE), transformers.LlavaConfig(), class_rows=1)
    processor.save_pretrained(folder)
    saved = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(saved | {"processor_class": "Maira2Processor"}))
    config = {"model_type": "maira2", "image_token_index": IMAGE_TOKEN, "projector_n_layers": layers}
    config |= {"text_config": language.config.to_dict(), "vision_config": vision.to_dict()}
    (folder / "config.json").write_text(json.dumps(config | {"vision_feature_layer": layer}))
    return _Maira(language.eval(), processor, whole["backbone"].eval(), whole["projector"], layer)
