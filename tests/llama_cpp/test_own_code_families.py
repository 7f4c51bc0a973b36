"""llama.cpp runs our files of the families whose code is not in transformers."""

import pytest
import torch
from convert.models.cases import own_code

import nspeed
from support.conversion import edit_config, edited_tensors
from support.llama_cpp import assert_same_predictions
from support.models.checkpoints import VOCAB_SIZE
from support.models.own_tokenizers import sentencepiece_model, tiktoken_file

ROWS = 1024
# llama.cpp tells the two Baichuans apart by their depth.
CASES = {
    "chatglm": (own_code.chatglm("", {"rope_ratio": 500}), None, None),
    "qwen": (own_code.qwen("", {}), "qwen.tiktoken", tiktoken_file),
    "baichuan-7b": (
        own_code.baichuan("", {"max_position_embeddings": 512, "z_loss_weight": 0}, num_hidden_layers=32),
        "tokenizer.model",
        sentencepiece_model,
    ),
    "baichuan-13b": (own_code.baichuan("", {}, num_hidden_layers=40), "tokenizer.model", sentencepiece_model),
}


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_predicts_what_we_do(llama, tmp_path, name):
    case, vocabulary_name, vocabulary = CASES[name]
    (folder := tmp_path / "checkpoint").mkdir()
    case.prepare(folder)
    if vocabulary:
        (folder / vocabulary_name).write_bytes(vocabulary())
        generator = torch.Generator().manual_seed(0)
        with edited_tensors(edit_config(folder, vocab_size=ROWS)) as tensors:
            for key in [key for key, tensor in tensors.items() if len(tensor) == VOCAB_SIZE]:
                tensors[key] = 0.2 * torch.randn(ROWS, own_code.WIDTH, generator=generator)
    assert_same_predictions(llama, nspeed.convert_model(folder, tmp_path / "ours.gguf"), tmp_path, 0.02)
