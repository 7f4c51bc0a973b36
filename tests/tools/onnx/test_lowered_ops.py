"""An export gives the logits of the file that it came from, which tests/convert/models holds to transformers."""

import numpy as np
import onnx
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from support.graphs import interpret, mixed_model, write_graph
from support.models.checkpoints import reference_logits, tiny_checkpoint
from support.models.family_cases import TOKENS, all_cases

CASES = {case.name: case for case in all_cases()}
REFUSED = {
    "jamba": "conv, scan",
    "nemotron_h": "conv, ssd",
    "granitemoehybrid-attention": None,
    "granitemoehybrid": "conv, ssd",
    "lfm": "conv",
    "qwen3_5": "conv, delta_rule",
    "qwen3_next": "conv, delta_rule",
    "yuan": "unfold",
    "t5": "cross_attention",
    "chatglm1": "prefix_before",
    "git": "prefix_of",
}
QUICK = ("llama", "opt", "gpt_neox", "bloom", "gemma2", "gptj", "qwen3", "deepseek_v3", "phi3-su", "jamba", "t5")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_a_family_gives_our_logits_or_its_ops_are_named(name, tmp_path):
    CASES[name].prepare(tmp_path)
    path, folder = nspeed.convert_model(tmp_path, tmp_path / "model.gguf"), tmp_path / "onnx"
    if ops := next((ops for family, ops in REFUSED.items() if name.startswith(family)), None):
        with pytest.raises(nspeed.ModelFileError, match=f"cannot be lowered.*{ops}"):
            nspeed.export_onnx(path, folder)
        assert not folder.exists()
        return
    onnx.checker.check_model(nspeed.export_onnx(path, folder))
    # In chunks, so that the cache is read back from partly filled pages.
    with nspeed.load(path, threads=1) as ours, nspeed.load(folder, threads=1, prompt_chunk=19) as exported:
        for tokens in (TOKENS, TOKENS[:1]):
            np.testing.assert_allclose(exported.logits(tokens), ours.logits(tokens), rtol=0, atol=1e-4)
        assert exported.engine.context_length == ours.engine.context_length
        assert exported.tokenizer.encode("Hello, 世界") == ours.tokenizer.encode("Hello, 世界")


def test_every_kind_of_experts_and_attention_is_exported(tied_file, tmp_path):
    graph, tensors = mixed_model()
    with ModelFile(tied_file) as file:
        tokenizer = {key: value for key, value in file.metadata.items() if key.endswith("huggingface.json")}
    nspeed.export_onnx(write_graph(tmp_path / "mixed.gguf", graph, tensors, tokenizer), tmp_path / "onnx")
    with nspeed.load(tmp_path / "onnx", threads=1, prompt_chunk=19) as exported:
        np.testing.assert_allclose(exported.logits(list(range(50))), interpret(graph, tensors, range(50)), atol=1e-4)


def test_dynamic_rope_follows_the_length_as_in_transformers(tmp_path):
    tiny_checkpoint(tmp_path, max_position_embeddings=16, rope_scaling={"type": "dynamic", "factor": 4.0})
    with nspeed.load(nspeed.export_onnx(tmp_path, tmp_path / "onnx"), threads=1, prompt_chunk=19) as exported:
        for tokens in (TOKENS[:12], TOKENS):
            np.testing.assert_allclose(exported.logits(tokens), reference_logits(tmp_path, tokens), rtol=0, atol=1e-4)
