"""llama.cpp's files of embedders and rerankers give the checkpoint's ids, vectors and scores."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

import nspeed
from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from support.models.encoders import (
    QUERY,
    TEXTS,
    assert_close,
    converted,
    edit_json,
    reference_scores,
    reference_vectors,
    save_encoder,
    save_model,
    save_reranker,
)

_PLAIN = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
_NOMIC = {
    **{"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None},
    **dict.fromkeys(
        ("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"), False
    ),
    "max_position_embeddings": 2048,
}
EMBEDDERS = {
    "bert": ("bert", {}),
    "cased": ("bert", {"cased": True, "pooling": "cls"}),
    "roberta": ("roberta", {}),
    "xlm-roberta": ("xlm-roberta", {"pooling": "cls"}),
    "modernbert": ("modernbert", {"hidden_activation": "silu", "local_rope_theta": 20.0, "norm_eps": 0.1}),
    "nomic": ("nomic_bert", _NOMIC),
    "qwen3": ("qwen3", {"pooling": "lasttoken"}),
    "gemma": (
        "gemma3_text",
        {
            "dense": [
                {"in_features": 64, "out_features": 96, **_PLAIN},
                {"in_features": 96, "out_features": 64, **_PLAIN},
            ]
        },
    ),
}
RERANKERS = ("roberta", "xlm-roberta", "modernbert")


@pytest.fixture(scope="module")
def folders(tmp_path_factory, llama_source):
    root = tmp_path_factory.mktemp("embedders")
    made = {name: save_encoder(root / name, kind, **config) for name, (kind, config) in EMBEDDERS.items()}
    made |= {f"{kind} reranker": save_reranker(root / f"{kind}-reranker", kind) for kind in (*RERANKERS, "bert")}
    made["bare"] = save_encoder(root / "bare", pooling=None)
    causal = transformers.AutoModelForCausalLM
    made["qwen3 reranker"] = save_model(root / "qwen3-reranker", "qwen3", causal, max_position_embeddings=1024)
    edit_json(made["qwen3 reranker"] / "tokenizer_config.json", model_max_length=1024)
    subprocess.run(
        [sys.executable, Path(__file__).with_name("run_converter.py"), llama_source, *made.values()], check=True
    )
    return made


def theirs(folder, name="theirs.gguf"):
    assert not (failure := folder / "failure.txt").exists(), failure.read_text()
    return nspeed.load(folder / name, threads=1, memory_dtype="f32")


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors(folders, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[name])
    with theirs(folders[name]) as model:
        for text in (*TEXTS, "ÀÉ ПРИВЕТ, Ö\u2581\u2581 [unused0] ##er\x00\t" + "e" * 101, f"a{tokenizer.pad_token}b"):
            assert model.tokenizer.encode(text) == tokenizer.encode(text)
        assert_close(model.embed(TEXTS), reference_vectors(folders[name]))
        np.testing.assert_allclose(np.linalg.norm(model.embed(TEXTS, dimensions=8), axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("kind", RERANKERS)
def test_scores(folders, kind):
    with theirs(folder := folders[f"{kind} reranker"]) as model:
        assert_close(model.rerank(QUERY, TEXTS), reference_scores(folder))


def test_qwen3_reranker_brings_its_template(folders):
    with theirs(folder := folders["qwen3 reranker"]) as model, converted(folder, pooling="rank") as ours:
        assert_close(model.rerank(QUERY, TEXTS), ours.rerank(QUERY, TEXTS))


@pytest.mark.parametrize(("name", "message"), [("bert reranker", "lacks its pooler"), ("bare", "--pooling")])
def test_a_file_that_lacks_a_part_is_refused(folders, name, message):
    with pytest.raises(ModelFileError, match=message):
        theirs(folders[name])


def test_llama_cpp_runs_our_file(tmp_path, llama):
    folder, text = save_encoder(tmp_path), "The Quick fox, said the Assistant!"
    path = nspeed.convert_model(folder, tmp_path / "ours.gguf")
    # The program prints through a logging thread that it never waits for, so it may exit first.
    runs = (llama("embedding", "-m", path, "-p", text, "--embd-output-format", "array", "-t", 1) for _ in range(10))
    printed = next(one for one in runs if "]]" in one)
    found = np.array(json.loads(printed[printed.index("[[") : printed.index("]]") + 2]))
    # It has the tanh form of GELU, in f16.
    assert (found * reference_vectors(folder, [text])).sum() > 0.9999


def test_llama_quantize_stores_single_rows_as_vectors(folders, llama):
    folder = folders["xlm-roberta reranker"]
    llama("quantize", folder / "theirs.gguf", folder / "copy.gguf", "f32", 1)
    with ModelFile(folder / "copy.gguf") as file:
        assert file.weights["token_types.weight"].shape == file.weights["cls.output.weight"].shape == (64,)
    with theirs(folder, "copy.gguf") as model:
        assert_close(model.rerank(QUERY, TEXTS), reference_scores(folder))
