"""The multi-token prediction layer is kept in the file, as an entry that nothing pays for until it is used."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import nspeed
from nspeed import ir
from nspeed.api.load import open_model_file
from nspeed.convert import open_checkpoint
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource
from nspeed.quantize.options import USUAL_WINDOWS
from nspeed.runtime.engine import Engine
from nspeed.runtime.runner import SequenceInput
from support.conversion import edited_tensors
from support.models.family_cases import TOKENS, all_cases
from support.weights.foreign_files import with_foreign_keys

CASES = {case.name: case for case in all_cases()}
QWEN = ("mtp.layers.0.", *(f"mtp.{name}" for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")))
DEEPSEEK = tuple(f"model.layers.2.{name}" for name in ("", "eh_proj", "enorm", "hnorm", "shared_head.norm"))
NAMES = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), QWEN)
NAMES |= dict.fromkeys(("glm4_moe", "glm4_moe_lite", "deepseek_v3-mtp"), DEEPSEEK)
STATES = torch.randn(len(TOKENS), 64, generator=torch.Generator().manual_seed(0))


def checkpoint(folder, name):
    folder.mkdir()
    CASES[name].write(folder)
    with edited_tensors(folder) as tensors:
        for seed, part in enumerate(NAMES[name][1:]):
            weight = tensors[f"{part}.weight"]
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
            weight.copy_(noise * 0.1 + (weight.ndim == 1) * 0.7)
    return folder


@torch.no_grad()
def expected_logits(folder, name):
    """transformers runs the block as a model of one layer, on the projection of the two normed inputs."""
    block, projection, token_norm, state_norm, last_norm = NAMES[name]
    alone = shutil.copytree(folder, folder.with_name("alone"))
    with edited_tensors(alone) as tensors:
        every = {key.replace("language_model.", ""): tensors.pop(key) for key in list(tensors)}
        tensors |= {key.replace(block, "model.layers.0."): one for key, one in every.items() if key.startswith(block)}
        tensors["model.norm.weight"] = every[f"{last_norm}.weight"].clone()
        table = tensors["model.embed_tokens.weight"] = every["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = every.get("lm_head.weight", table).clone()
    config = json.loads((alone / "config.json").read_text())
    config = config.get("text_config", config) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    config |= {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"]}
    (alone / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained(alone, dtype=torch.float32)

    def normed(x, weight):
        return torch.func.functional_call(model.model.norm, {"weight": every[f"{weight}.weight"]}, x)

    x = torch.cat([normed(table[TOKENS], token_norm), normed(STATES, state_norm)], 1) @ every[f"{projection}.weight"].T
    return model(inputs_embeds=x[None], use_cache=False).logits[0].numpy()


def draft_logits(path):
    """Runs the entry as if it were the decoder."""
    with open_model_file(path) as file:
        source, entry = file.source(), file.graph.entries[ir.MTP]
        assert file.graph.kind(ir.MTP) is ir.EntryKind.MTP
        graph = ir.Graph({ir.DECODER: ir.Entry(entry.nodes, {ir.LOGITS: entry.outputs[ir.DRAFT_LOGITS]})}, 512)
        save_model(
            alone := path.with_suffix(".mtp"), ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, source.tensors), {}
        )
    with open_model_file(alone) as file:
        runner = Engine(file, threads=1).decoder
        return runner.run([SequenceInput(runner.new_sequence(), TOKENS, len(TOKENS), extras=STATES.numpy())])


@pytest.mark.parametrize("name", NAMES)
def test_the_entry_gives_the_layers_logits_from_our_file_and_from_one_without_a_graph(tmp_path, name):
    folder = checkpoint(tmp_path / "model", name)
    expected = expected_logits(folder, name)
    for path in (nspeed.convert_model(folder, tmp_path / "a.gguf"), with_foreign_keys(tmp_path / "b.gguf", folder, {})):
        np.testing.assert_allclose(draft_logits(path), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe"])
@pytest.mark.parametrize("is_partial", [False, True])
def test_a_checkpoint_that_has_lost_the_layer_converts_without_it(tmp_path, caplog, name, is_partial):
    folder = checkpoint(tmp_path / "model", name)
    whole = open_checkpoint(folder)
    with edited_tensors(folder) as tensors:
        for key in [key for key in tensors if key.startswith(NAMES[name][1] if is_partial else NAMES[name])]:
            del tensors[key]
    source = open_checkpoint(folder)
    assert source.tensors.keys() == {key for key in whole.tensors if not key.startswith("blk.2.")}
    assert not any("nextn" in key for key in source.metadata)
    graph, whole_graph = (ir.from_json(one.metadata[ir.GRAPH_KEY]) for one in (source, whole))
    assert graph.entries == {ir.DECODER: whole_graph.decoder}
    assert ("The MTP layer is left out" in caplog.text) == is_partial


@pytest.mark.parametrize(
    ("options", "bits"),
    [({}, 4), ({"method": "gptq"}, 4), ({"method": "smoothquant"}, 8), ({"precision": "q4_0", "method": "rtn"}, 4)],
)
def test_quantizing_gives_it_the_layers_bits_and_loading_leaves_it_alone(tmp_path, monkeypatch, options, bits):
    for method in USUAL_WINDOWS:
        monkeypatch.setitem(USUAL_WINDOWS, method, 2)
    folder = checkpoint(tmp_path / "model", "qwen3_5_moe")
    path = nspeed.quantize_model(folder, tmp_path / "small.gguf", threads=1, **options)
    with open_model_file(path) as file:
        own = [name for name in ir.matrix_roles(file.graph) if name.startswith("blk.2.")]
        assert {file.weights[name].format.bits for name in own} == {bits}
        Engine(file, threads=1)
        assert all(getattr(file.weights[name], "panels", None) is None for name in own)
    expected = expected_logits(folder, "qwen3_5_moe")
    errors = np.linalg.norm(draft_logits(path) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.5  # Unrelated logits would be 1.4 apart.
