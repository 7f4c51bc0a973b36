"""The modules, prompts and limits of sentence-transformers, in its old and new spellings."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

import nspeed
from nspeed.api.convert import convert_and_verify
from nspeed.convert.cached import checkpoint_state
from nspeed.convert.layers import pooling as pooling_layers
from nspeed.errors import CheckpointError, InputError, OptionError
from support.hub import mock_hub
from support.models.checkpoints import tiny_checkpoint
from support.models.encoders import (
    QUERY,
    TEXTS,
    WIDTH,
    assert_close,
    converted,
    edit_json,
    reference_scores,
    reference_vectors,
    save_encoder,
    save_model,
    save_reranker,
    write_json,
)

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = {"prompts": {"query": "Find the fox: ", "document": "", "other": "Once "}, "default_prompt_name": "other"}
DENSE = {"in_features": WIDTH, "out_features": 24}
PAIR_TEMPLATE = (
    "<|im_start|>{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') "
    "| first | default('Judge') }}"
    "{% for one in messages if one.role != 'system' %}\n{{ one.role }}: {{ one.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_end|>{% endif %} so"
)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bare"), pooling=None)


def causal_model(folder, **config):
    return save_model(folder, "qwen3", transformers.AutoModelForCausalLM, max_position_embeddings=1024, **config)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_with_prompts(tmp_path, include_prompt):
    settings = PROMPTS | {"include_prompt": include_prompt}
    folder = save_encoder(tmp_path, pooling=MODES, normalize=False, settings=settings)
    with converted(folder) as model:
        for name in (None, "query", "document"):
            assert_close(model.embed(TEXTS, prompt_name=name), reference_vectors(folder, prompt_name=name))


@pytest.mark.parametrize("safe", [True, False])
def test_a_pipeline_as_the_library_saves_it(tmp_path, bare, safe):
    torch.manual_seed(0)
    norm = LayerNorm(40)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    modules = [
        Transformer(str(bare), max_seq_length=20),
        Pooling(WIDTH, ("lasttoken", "cls")),
        Normalize(),
        Dropout(0.5),
    ]
    modules += [Dense(2 * WIDTH, 40, activation_function=torch.nn.GELU(), use_residual=True), norm]
    modules += [Dense(40, 40, bias=False, activation_function=None, use_residual=True), Dense(40, 32), Normalize()]
    SentenceTransformer(modules=modules, truncate_dim=None if safe else 9, **PROMPTS).save(
        str(tmp_path), create_model_card=False, safe_serialization=safe
    )
    with converted(tmp_path) as model:
        assert_close(model.embed(TEXTS, truncate=True), reference_vectors(tmp_path))


def test_the_length_limit_and_lower_casing(tmp_path):
    folder = save_encoder(tmp_path, cased=True, settings={"max_seq_length": 24, "do_lower_case": True})
    with converted(folder) as model:
        assert_close(model.embed(TEXTS, truncate=True), reference_vectors(folder))
        with pytest.raises(InputError, match="24"):
            model.embed(TEXTS)


def move_into_folder(folder):
    (folder / "0_Transformer").mkdir()
    for path in [
        path
        for path in folder.iterdir()
        if path.is_file() and path.name not in ("modules.json", "config_sentence_transformers.json")
    ]:
        path.rename(folder / "0_Transformer" / path.name)
    first, *others = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [first | {"path": "0_Transformer"}, *others])


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_modules_come_from_the_hub_too(tmp_path, monkeypatch, is_nested):
    folder = save_encoder(tmp_path / "saved", dense=[DENSE], settings=PROMPTS | {"max_seq_length": 24})
    expected = reference_vectors(folder)
    if is_nested:
        move_into_folder(folder)
    write_json(folder / "onnx" / "config.json", {})
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("owner/embedder", folder)
        with nspeed.load("owner/embedder", threads=1, memory_dtype="f32") as model:
            assert_close(model.embed(TEXTS, truncate=True), expected)
        assert "onnx/config.json" not in hub.fetched


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LSTM", "pylate.models.Dense.Dense"])
def test_a_module_that_we_lack_is_refused_before_the_weights_are_fetched(tmp_path, monkeypatch, kind):
    folder = save_encoder(tmp_path / "saved")
    listed = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [*listed, {"path": "3_Other", "type": kind}])
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("owner/embedder", folder)
        with pytest.raises(CheckpointError, match=f"{kind}', which nspeed lacks"):
            nspeed.convert_model("owner/embedder")
        assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1_Pooling/config.json", None, "lacks 1_Pooling/config.json"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "sets pooling_mode"),
        ("2_Dense/model.safetensors", None, "2_Dense has no model.safetensors"),
        ("2_Dense/config.json", {"out_features": 5}, "linear.weight has shape"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "sets activation_function"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "sets module_input_name"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "sets transformer_task"),
        ("sentence_bert_config.json", {"query_length": 8}, "sets query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "no prompt of that name"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Transformer"}], "one Pooling"),
        ("modules.json", [{"path": "../up", "type": "sentence_transformers.models.Transformer"}], "inside the folder"),
        ("modules.json", [], "not a list of 1 to"),
    ],
)
def test_a_pipeline_that_we_would_get_wrong_is_refused(tmp_path, name, change, message):
    path = save_encoder(tmp_path, dense=[DENSE]) / name
    if change is None:
        path.unlink()
    else:
        edit_json(path, **change) if isinstance(change, dict) else write_json(path, change)
    with pytest.raises(CheckpointError, match=message):
        nspeed.convert_model(tmp_path, tmp_path / "model.gguf")


def test_a_changed_module_is_a_changed_checkpoint(tmp_path):
    before = checkpoint_state(save_encoder(tmp_path))
    os.utime(tmp_path / "1_Pooling" / "config.json", (1, 1))
    assert checkpoint_state(tmp_path) != before


def test_pooling_is_never_guessed(tmp_path, bare):
    with pytest.raises(CheckpointError, match="--pooling cls, last"):
        nspeed.convert_model(bare, tmp_path / "model.gguf")
    expected = SentenceTransformer(modules=[Transformer(str(bare)), Pooling(WIDTH, "cls")]).encode(TEXTS)
    with converted(bare, pooling="cls") as model:
        assert_close(model.embed(TEXTS), expected)


def test_pooling_is_refused_where_it_has_no_place(tmp_path, bare):
    cases = {
        "says how this model pools": (save_encoder(tmp_path / "embedder"), "cls"),
        "not llama": (tiny_checkpoint(tmp_path / "llama"), "last"),
        "needs a classifier head": (bare, "rank"),
        "median": (bare, "median"),
    }
    for message, (folder, mode) in cases.items():
        with pytest.raises(OptionError, match=message):
            nspeed.convert_model(folder, tmp_path / "model.gguf", pooling=mode)


def test_a_reranker_that_pools_and_scores_with_dense_layers(tmp_path, bare):
    modules = [
        Transformer(str(bare)),
        Pooling(WIDTH, "cls"),
        Dense(WIDTH, 1, activation_function=None, module_output_name="scores"),
    ]
    CrossEncoder(modules=modules, prompts={"query": "Once "}, default_prompt_name="query").save(
        str(tmp_path), create_model_card=False
    )
    with converted(tmp_path) as model:
        assert_close(model.rerank(QUERY, TEXTS), reference_scores(tmp_path))


def test_a_classifier_as_the_library_saves_it(tmp_path):
    CrossEncoder(str(save_reranker(tmp_path / "bare")), max_length=40).save(str(tmp_path), create_model_card=False)
    with converted(tmp_path) as model:
        assert_close(model.rerank(QUERY, TEXTS, truncate=True), reference_scores(tmp_path))


@pytest.mark.parametrize(("tied", "default"), [(True, None), (False, "query")])
def test_a_language_model_answers_yes_or_no_in_its_chat_template(tmp_path, tied, default):
    folder = causal_model(tmp_path / "bare", tie_word_embeddings=tied)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    reranker = CrossEncoder(
        str(folder), prompts={"query": "Find the fox", "other": "Once"}, default_prompt_name=default
    )
    reranker[0].processing_kwargs = {"chat_template": {"add_generation_prompt": tied}}
    reranker.save(str(tmp_path), create_model_card=False)
    with converted(tmp_path) as model:
        for name in (None, "other"):
            assert_close(model.rerank(QUERY, TEXTS, prompt_name=name), reference_scores(tmp_path, prompt_name=name))


def test_qwen3_reranker_without_modules_is_asked_as_its_model_card_does(tmp_path):
    folder = causal_model(tmp_path)
    edit_json(folder / "tokenizer_config.json", model_max_length=1024)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference, expected = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for document in TEXTS:
        text = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
            f"Given a web search query, retrieve relevant passages that answer the query\n<Query>: {QUERY}\n"
            f"<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = reference(torch.tensor([tokenizer.encode(text, add_special_tokens=False)])).logits[0, -1].detach()
        expected.append(logits[tokenizer.vocab["yes"]] - logits[tokenizer.vocab["no"]])
    with converted(folder, pooling="rank") as model:
        assert_close(model.rerank(QUERY, TEXTS), np.array(expected))
    with converted(folder) as model:
        assert len(model.generate("Once", max_new_tokens=2, min_new_tokens=2).token_ids) == 2


def verified(folder, outtype=None, pooling=None):
    origin = dict.fromkeys(("revision", "token", "config_file", "lora", "like"))
    return convert_and_verify(folder, folder / "model.gguf", outtype=outtype, progress=None, pooling=pooling, **origin)[
        1
    ]


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (lambda folder: save_encoder(folder, "modernbert", dense=[DENSE], settings=PROMPTS), {}),
        (lambda folder: save_encoder(folder, "mpnet"), {"outtype": "bf16"}),
        (save_reranker, {"pooling": "max"}),
        (save_reranker, {}),
        (
            lambda folder: edit_json(causal_model(folder) / "tokenizer_config.json", model_max_length=1024),
            {"pooling": "rank"},
        ),
    ],
)
def test_verify_passes_a_right_file(tmp_path, save, options):
    save(tmp_path)
    verification = verified(tmp_path, **options)
    assert verification.ok, verification.failures()
    assert (tmp_path / "model.gguf").exists()


def test_verify_keeps_no_wrong_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        pooling_layers, "_dense", lambda g, x, index, hparams, weights: g.linear(x, *weights["dense_2"])
    )
    assert verified(save_encoder(tmp_path, dense=[DENSE])).failures().startswith("Vectors")
    assert not (tmp_path / "model.gguf").exists()
