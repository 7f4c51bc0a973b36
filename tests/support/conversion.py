"""Edits checkpoints in the ways that publishers and accidents do, and runs their conversions."""

import json
import re
from contextlib import contextmanager

import numpy as np
from safetensors.torch import load_file, save_file

from nspeed.convert import open_checkpoint
from nspeed.formats.save import float_formats, save_model
from nspeed.runtime.model import Model
from support.models.checkpoints import VOCAB_SIZE, reference_logits

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 48).tolist()


def edit_config(folder, *, without=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(config | changes))
    return folder


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, metadata={"format": "pt"})


def convert(folder, outtype="f32", **options):
    source, path = open_checkpoint(folder, **options), folder / f"model-{outtype}.gguf"
    save_model(path, source, float_formats(source, outtype))
    return path


def assert_logits_match(folder, lengths=(48,)):
    with Model.from_file(convert(folder), threads=1) as model:
        for length in lengths:
            expected = reference_logits(folder, TOKENS[:length])
            np.testing.assert_allclose(model.logits(TOKENS[:length]), expected, rtol=0, atol=1e-4)


def read_all(source):
    return {name: tensor.read() for name, tensor in source.tensors.items()}


def rename_tensors(folder, *rules):
    """Each rule is a regular expression and its replacement."""
    with edited_tensors(folder) as tensors:
        for name in list(tensors):
            renamed = name
            for pattern, replacement in rules:
                renamed = re.sub(pattern, replacement, renamed)
            tensors[renamed] = tensors.pop(name)


def replace_config(folder, **config):
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE, "eos_token_id": 0, **config}))
