"""The two files that llama.cpp's converter makes of a Gemma see what transformers sees."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nspeed
from support.conversion import rename_tensors
from support.models.gemma_vision import AS_PUBLISHED
from support.models.vision import picture

IMAGES = [picture(1), picture(2, 30, 71)]
LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_source):
    folders = {name: tmp_path_factory.mktemp("checkpoint") for name in AS_PUBLISHED}
    originals = {name: make(folders[name]) for name, make in AS_PUBLISHED.items()}
    rename_tensors(folders["gemma3"], ("^vision_tower", "vision_tower.vision_model"))  # As it is published.
    script = Path(__file__).with_name("run_converter.py")
    subprocess.run([sys.executable, script, llama_source, *folders.values()], check=True)
    return {name: (folders[name], originals[name]) for name in AS_PUBLISHED}


@pytest.mark.parametrize("name", AS_PUBLISHED)
def test_its_text_file_and_mmproj_give_transformers_answer(converted, name):
    folder, original = converted[name]
    assert not (failure := folder / "failure.txt").exists(), failure.read_text()
    parts = [{"type": "image", "image": image} for image in IMAGES]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "the fox"}]}]
    inputs = original.chat_inputs(chat)
    tokens, logprobs = original.generate(inputs, **LENGTH)
    # An mmproj does not hold Gemma 4's budget, which is 70 rows here.
    options = {} if name == "gemma3" else {"image_size": 101}
    with nspeed.load(folder / "theirs.gguf", threads=1, memory_dtype="f32", prompt_chunk=7) as model:
        result = model.generate(chat, logprobs=True, **LENGTH, **options)
    assert (result.prompt_token_ids, result.token_ids) == (inputs["input_ids"][0].tolist(), tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)
