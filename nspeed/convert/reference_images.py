"""A prompt with an image, as transformers' processor and model take it."""

import importlib
from typing import Any

import numpy as np

from nspeed.convert.reference import Reference
from nspeed.formats.source import Floats
from nspeed.media.images import read_image
from nspeed.runtime.model import Model

_QUESTION = "What is in this picture?"


def _picture() -> Any:
    """Waves, which differ by channel and direction so that no mix-up of axes can pass."""
    rows, columns, channels = np.mgrid[:230, :500, :3]
    return read_image(0.5 + 0.5 * np.sin(rows / (9 + 7 * channels)) * np.cos(columns * (rows + 90) / 4000 + channels))


class ImageCase:
    """Raises whatever transformers does, if the checkpoint has no processor that it can load."""

    def __init__(self, model: Model, reference: Reference) -> None:
        settings, self._model, self._reference = model.media.require("image"), model, reference
        auto = importlib.import_module("transformers").AutoProcessor
        self.processor = auto.from_pretrained(reference.folder, trust_remote_code=False, backend="pil")
        self.processor.tokenizer = reference.tokenizer
        leads, marker = settings.flag("leads"), model.tokenizer.decode([settings.whole("token", 0)])
        self._text = _QUESTION if leads else f"{marker}\n{_QUESTION}"
        self._options: dict[str, Any] = {"images": _picture()}
        sizes = {}
        if settings.has("longest_edge") and settings.flag("split"):  # Three tiles show as much as seventeen.
            self._options["image_size"] = 2 * settings.whole("size")
            sizes = {"size": {"longest_edge": self._options["image_size"]}}
        inputs = dict(self.processor(text=self._text, images=[self._options["images"]], return_tensors="pt", **sizes))
        if leads and int(inputs["input_ids"][0, -1]) in model.tokenizer.eos_token_ids:
            inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
        self._inputs = inputs
        self.ids: list[int] = inputs["input_ids"][0].tolist()

    def theirs(self) -> Floats:
        return self._reference.last_logits(self._inputs)

    def ours(self) -> tuple[list[int], Floats]:
        """The prompt's ids, and the logits after it."""
        rows: list[Floats] = []

        def record(ids: object, logits: Floats) -> Floats:
            rows.append(logits.copy())
            return logits

        options: dict[str, Any] = self._options | {"max_new_tokens": 1, "ignore_generation_config": True}
        result = self._model.generate(self._text, logits_processor=record, **options)
        return result.prompt_token_ids, rows[0]

    def chat_ids(self, chat: list[dict[str, str]]) -> list[int] | None:
        """The processor's template may want each text as a part, and the processor may add BOS."""
        if not self.processor.chat_template:
            return None
        parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in chat]
        return list(self.processor.apply_chat_template(parts, add_generation_prompt=True, tokenize=True)[0])
