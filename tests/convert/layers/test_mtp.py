"""The multi-token prediction layer is kept in the file as an entry, from which speculative decoding guesses."""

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
from nspeed.runtime.decoding import drafters, speculative
from nspeed.runtime.decoding.drafters import MtpDrafter
from nspeed.runtime.engine import Engine
from nspeed.runtime.runner import SequenceInput
from support.conversion import edited_tensors
from support.generation import assert_no_page_is_held, set_on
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


def expected_logits(folder, name):
    return reference_layer(folder, name)(TOKENS, STATES)[0].numpy()


def reference_layer(folder, name):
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

    @torch.no_grad()
    def logits_and_states(tokens, states):
        x = torch.cat([normed(table[tokens], token_norm), normed(states, state_norm)], 1)
        x = model.model(inputs_embeds=x[None] @ every[f"{projection}.weight"].T, use_cache=False).last_hidden_state[0]
        return model.lm_head(x), x

    return logits_and_states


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
def test_quantizing_gives_it_the_layers_bits(tmp_path, monkeypatch, options, bits):
    for method in USUAL_WINDOWS:
        monkeypatch.setitem(USUAL_WINDOWS, method, 2)
    folder = checkpoint(tmp_path / "model", "qwen3_5_moe")
    path = nspeed.quantize_model(folder, tmp_path / "small.gguf", threads=1, **options)
    with open_model_file(path) as file:
        own = [name for name in ir.matrix_roles(file.graph) if name.startswith("blk.2.")]
        assert {file.weights[name].format.bits for name in own} == {bits}
        assert Engine(file, threads=1).mtp
    expected = expected_logits(folder, "qwen3_5_moe")
    errors = np.linalg.norm(draft_logits(path) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.5  # Unrelated logits would be 1.4 apart.


@pytest.fixture
def cheap_guesses(monkeypatch):
    """Among experts a further token is dear, and few would be guessed."""
    monkeypatch.setattr("nspeed.runtime.step_costs._EXPERTS", (0.05, 0.1))


@pytest.mark.parametrize("name", ["qwen3_next", "glm4_moe", "deepseek_v3-mtp"])
def test_generation_gives_the_layer_the_inputs_of_the_reference(tmp_path, monkeypatch, cheap_guesses, name):
    folder = checkpoint(tmp_path / "model", name)
    model = nspeed.load(nspeed.convert_model(folder, tmp_path / "a.gguf"), threads=1)
    prompt, options = list(TOKENS[:9]), {"max_new_tokens": 24, "eos_token_id": []}
    reply = model.generate(prompt, draft="off", **options).token_ids
    calls, chosen, run = [], [], MtpDrafter.logits

    def logits(drafter, guesses):
        calls.append((len(chosen), list(guesses), run(drafter, guesses)))
        return calls[-1][2]

    def mostly_right(_):
        at = calls[-1][0] + len(calls[-1][1])
        return (reply[at] if at % 5 else 7), 0.99

    monkeypatch.setattr(MtpDrafter, "logits", logits)
    monkeypatch.setattr(speculative, "likeliest", mostly_right)
    result = model.generate(prompt, stopping_criteria=lambda ids, _: chosen.append(ids[-1]), **options)
    assert result.token_ids == reply
    assert result.timings.reused_tokens > 0
    assert 8 < result.timings.accepted_tokens < result.timings.drafted_tokens

    decoder = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
    with torch.no_grad():  # Row i is the state from which reply[i + 1] was chosen.
        hidden = decoder(torch.tensor([prompt + reply]), use_cache=False).last_hidden_state[0, len(prompt) :]
    layer = reference_layer(folder, name)
    assert max(len(guesses) for _, guesses, _ in calls) > 1
    for settled, guesses, found in calls:
        tokens, states = reply[1:settled], hidden[: settled - 1]
        for guess in guesses:
            tokens, states = [*tokens, guess], torch.cat([states, layer(tokens, states)[1][-1:]])
        np.testing.assert_allclose(found, layer(tokens, states)[0][-1], rtol=0, atol=2e-3)


def counting_model(folder, name, *, is_right=True):
    """Its layers add nothing, and its head gives the id after each token's. Its MTP layer passes the token on."""
    checkpoint(folder, name)
    with edited_tensors(folder) as tensors:
        for key, tensor in tensors.items():
            if any(part in key for part in ("o_proj", "out_proj", "down_proj")):
                tensor.zero_()
            elif tensor.ndim == 1 and "norm" in key:
                tensor.fill_(1)
        table = tensors["model.embed_tokens.weight"]
        table.copy_(torch.nn.functional.normalize(torch.randn(table.shape, generator=torch.Generator().manual_seed(0))))
        tensors["lm_head.weight"] = 3 * table.roll(1, 0)
        tensors[f"{NAMES[name][1]}.weight"] = torch.eye(64, 128) * (1 if is_right else -1)
    return nspeed.load(nspeed.convert_model(folder, folder / "a.gguf"), threads=1, context_length=96)


@pytest.mark.parametrize("name", ["qwen3_next", "glm4_moe"])
def test_a_layer_that_is_right_saves_most_steps(tmp_path, monkeypatch, cheap_guesses, name):
    model = counting_model(tmp_path / "model", name)
    monkeypatch.setattr(drafters, "_MTP_CONTEXT", 40)

    def check(starts, count, **options):
        prompts = [list(range(start - 40, start)) for start in starts]
        results = model.generate(prompts, max_new_tokens=count, eos_token_id=[], **options)
        for start, result in zip(starts, results, strict=True):
            assert result.token_ids == list(range(start, start + count))
            assert result.timings.accepted_tokens == result.timings.drafted_tokens > count / 2
        return results[0].timings

    assert check([50], 30).reused_tokens == 0
    assert check([50], 50).reused_tokens > 30
    check([60, 130], 40)
    check([50], 200, keep=2)  # The context is cut several times.
    for draft in ("off", "lookup"):
        assert model.generate([10, 11], max_new_tokens=30, draft=draft).timings.drafted_tokens == 0
    assert_no_page_is_held(model)
    assert model.engine.mtp.pages.pages_in_use == 0


def test_a_layer_that_is_wrong_gives_way_to_lookup(tmp_path, monkeypatch, cheap_guesses):
    model, calls, run = counting_model(tmp_path / "model", "glm4_moe", is_right=False), [], MtpDrafter.logits
    monkeypatch.setattr(MtpDrafter, "logits", lambda *arguments: calls.append(1) or run(*arguments))
    script = [*range(200, 140, -2), *range(200, 140, -2)]
    result = model.generate([10, 11], max_new_tokens=60, logits_processor=set_on(script, 2))
    assert result.token_ids == script
    assert 0 < len(calls) < len(script) / 4
    assert result.timings.accepted_tokens > 15
