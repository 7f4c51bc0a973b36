"""Published models, from the hub, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from support.models.checkpoints import reference_model

pytestmark = pytest.mark.slow

PROMPT = "Once upon a time"


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-160m"]
)
def files(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp("real")
    f32 = nspeed.convert_model(name, folder / "f32.gguf")
    int4 = nspeed.quantize_model(f32, folder / "int4.gguf", weight_dtype="int4", group_size=128, method="rtn")
    yield name, f32, int4
    f32.unlink()
    int4.unlink()


def test_f32_gives_the_tokens_and_logits_of_transformers(files):
    name, f32, _ = files
    reference, ids = reference_model(name), transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    expected = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=32)
    with nspeed.load(f32) as model:
        result = model.generate(PROMPT, max_new_tokens=32)
        assert result.prompt_token_ids + result.token_ids == expected[0].tolist()
        found = model.logits(expected[0])
    # "Float rounding" is what transformers itself loses in f32, measured against its own f64.
    with torch.no_grad():
        single, exact = reference(expected).logits[0].numpy(), reference.double()(expected).logits[0].numpy()
    assert np.abs(found - exact).max() <= 4 * np.abs(single - exact).max()


def test_int4_stays_coherent(files):
    name, f32, int4 = files
    with nspeed.load(int4) as model:
        result = model.generate(PROMPT, max_new_tokens=32)
    with nspeed.load(f32) as judge:
        logits = judge.logits(result.prompt_token_ids + result.token_ids)[len(result.prompt_token_ids) - 1 : -1]
    # The original finds ordinary prose about 3 nats a token surprising, and garbage 10 or more.
    assert torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(result.token_ids)) < 3, name
    assert len(set(result.token_ids)) > 5


def extreme_at_lowest_code(matrix, bits):
    half, columns = 2 ** (bits - 1), matrix.shape[1]
    groups = torch.nn.functional.pad(matrix, (0, -columns % 128)).reshape(len(matrix), -1, 128)
    scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -half).half().float()
    return ((groups / scales).nan_to_num().round().clamp(-half, half - 1) * scales).flatten(1)[:, :columns]


def simulate_plain_rule(reference):
    """int4 at group 128 with an 8-bit head and embedding, in torch alone."""
    vocabulary = {reference.get_input_embeddings().weight, reference.get_output_embeddings().weight}
    for module in reference.modules():
        if isinstance(module, Conv1D):
            module.weight.data = extreme_at_lowest_code(module.weight.data.T, 4).T.contiguous()
        elif isinstance(module, torch.nn.Linear) and module.weight not in vocabulary:
            module.weight.data = extreme_at_lowest_code(module.weight.data, 4)
    for weight in vocabulary:
        weight.data = extreme_at_lowest_code(weight.data, 8)


@torch.no_grad()
def test_int8_arithmetic_and_default_rounding_cost_little(files, shared_data, tmp_path):
    name, f32, int4 = files
    text = (shared_data / "text/wiki.test.raw").read_text()[:20000]
    windows = np.array(nspeed.load(f32).tokenizer.encode(text)[:1024]).reshape(2, 512)

    def log_probabilities(logits_of):
        return torch.cat([torch.as_tensor(logits_of(window))[256:] for window in windows]).log_softmax(1)

    def divergence(logits_of):
        return float((original.exp() * (original - log_probabilities(logits_of))).sum(1).mean())

    original = log_probabilities(nspeed.load(f32).logits)
    with ModelFile(int4) as file:
        save_model(tmp_path / "decoded.gguf", file.source(), {})
    same_weights = divergence(nspeed.load(tmp_path / "decoded.gguf").logits)
    (tmp_path / "decoded.gguf").unlink()
    reference = reference_model(name)
    simulate_plain_rule(reference)
    plain_rule = divergence(lambda window: reference(torch.tensor(window)[None]).logits[0])
    on_int8 = divergence(nspeed.load(int4).logits)
    print(f"{name}: KL {on_int8:.4f}, in floats {same_weights:.4f}, by the plain rule {plain_rule:.4f}")
    assert on_int8 <= 1.15 * same_weights
    assert same_weights <= plain_rule
