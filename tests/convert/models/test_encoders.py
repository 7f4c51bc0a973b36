"""Each family's vectors and scores are those of sentence-transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nspeed
from nspeed.errors import CheckpointError
from support.models.encoders import (
    ENCODERS,
    QUERY,
    TEXTS,
    assert_close,
    converted,
    edit_json,
    reference_scores,
    reference_vectors,
    save_encoder,
    save_reranker,
)

_BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True}
EMBEDDERS = [
    *((model_type, {}) for model_type in ENCODERS),
    ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1, "type_vocab_size": 3, "cased": True}),
    ("roberta", {"pad_token_id": 1, "hidden_act": "gelu_new", "max_position_embeddings": 300}),
    ("modernbert", {**_BIASES, "global_attn_every_n_layers": 2, "local_attention": 7, "hidden_activation": "silu"}),
    ("modernbert", {"global_rope_theta": 50.0, "local_rope_theta": 20.0, "norm_eps": 0.1}),
    ("nomic_bert", {"rope_theta": 30.0, "head_dim": 32, "hidden_act": "gelu"}),
    ("qwen3", {"pooling": "lasttoken"}),
    ("gemma3_text", {"dense": [{"in_features": 64, "out_features": 48, "bias": False}]}),
    ("gemma3_text", {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"] * 3}),
    ("gemma3_text", {"use_bidirectional_attention": False, "pooling": "lasttoken"}),
]
RERANKERS = [
    *((model_type, {}) for model_type in (*ENCODERS, "qwen3")),
    ("bert", {"type_vocab_size": 3}),
    ("modernbert", {**_BIASES, "classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"}),
]


@pytest.mark.parametrize(("model_type", "config"), EMBEDDERS)
def test_vectors(tmp_path, model_type, config):
    folder = save_encoder(tmp_path, model_type, **config)
    with converted(folder) as model:
        assert_close(model.embed(TEXTS), reference_vectors(folder))


@pytest.mark.parametrize(("model_type", "config"), RERANKERS)
def test_scores(tmp_path, model_type, config):
    folder = save_reranker(tmp_path, model_type, **config)
    with converted(folder) as model:
        assert_close(model.rerank(QUERY, TEXTS), reference_scores(folder))


@pytest.mark.parametrize("model_type", [*ENCODERS, "qwen3"])
def test_texts_that_spell_special_tokens_or_are_blank(tmp_path, model_type):
    folder = save_encoder(tmp_path, model_type)
    special = transformers.AutoTokenizer.from_pretrained(folder).all_special_tokens
    texts = [*(f"the {one} fox{one}{one} a" for one in special), *special, "", " \n", " a ", "a\0b"]
    with converted(folder) as model:
        assert_close(model.embed(texts), reference_vectors(folder, texts, batch_size=1))


def test_a_pair_that_spells_the_padding_token(tmp_path):
    folder, documents = save_reranker(tmp_path, "xlm-roberta"), ["the <pad> fox", "a"]
    with converted(folder) as model:
        assert_close(model.rerank("<pad> dog", documents), reference_scores(folder, documents, "<pad> dog"))


@pytest.mark.parametrize("model_type", ["bert", "roberta", "mpnet"])
def test_the_longest_text_ends_with_the_table_of_positions(tmp_path, model_type):
    folder = save_encoder(tmp_path, model_type, max_position_embeddings=22)
    length = 22 if model_type == "bert" else 20
    with converted(folder) as model:
        assert model.context_length == length
        edit_json(folder / "sentence_bert_config.json", max_seq_length=length)
        assert_close(model.embed(TEXTS, truncate=True), reference_vectors(folder))


def test_token_types_that_the_tokenizer_withholds_are_not_used(tmp_path):
    folder = save_reranker(tmp_path)
    with_types = reference_scores(folder)
    edit_json(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    with converted(folder) as model:
        found = model.rerank(QUERY, TEXTS)
    assert_close(found, reference_scores(folder))
    assert abs(found - with_types).max() > 0.01


def test_a_first_checkpoint_with_tensorflows_names_and_its_training_heads(tmp_path):
    folder = save_encoder(tmp_path)
    expected, path = reference_vectors(folder), folder / "model.safetensors"
    tensors = {
        "bert."
        + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(tensors | {"cls.predictions.bias": torch.zeros(3)}, path)
    with converted(folder) as model:
        assert_close(model.embed(TEXTS), expected)


@pytest.mark.parametrize(
    ("model_type", "old"),
    [
        ("nomic_bert", {"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_inner": "intermediate_size"}),
        ("modernbert", {}),
    ],
)
def test_the_publishers_first_names_for_settings(tmp_path, model_type, old):
    bases = (
        {"rope_theta": 30.0}
        if old
        else {"global_rope_theta": 50.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
    )
    folder = save_encoder(tmp_path, model_type, **bases)
    expected = reference_vectors(folder)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
    renamed = {name: sizes[new] for name, new in old.items()} | dict.fromkeys(old.values())
    edit_json(
        folder / "config.json",
        rope_parameters=None,
        layer_types=None,
        **renamed,
        **({"rotary_emb_base": 30} if old else bases),
    )
    with converted(folder) as model:
        assert_close(model.embed(TEXTS), expected)


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("bert", {"position_embedding_type": "relative_key"}),
        ("roberta", {"is_decoder": True}),
        ("nomic_bert", {"prenorm": True}),
        ("nomic_bert", {"moe_every_n_layers": 2}),
        ("nomic_bert", {"rotary_emb_fraction": 0.5}),
    ],
)
def test_a_variant_with_other_arithmetic_is_refused(tmp_path, model_type, setting):
    edit_json(save_encoder(tmp_path, model_type) / "config.json", **setting)
    with pytest.raises(CheckpointError, match=f"sets {next(iter(setting))}"):
        nspeed.convert_model(tmp_path, tmp_path / "model.gguf")


def test_a_classifier_with_several_labels_is_no_reranker(tmp_path):
    with pytest.raises(CheckpointError, match=r"3 labels.*--pooling"):
        nspeed.convert_model(save_reranker(tmp_path, num_labels=3), tmp_path / "model.gguf")
