"""SmolLM2-135M-Instruct, quantized and scored by both programs."""

import re
import shutil

import pytest

import nspeed
from support.commands import ns_json

CHUNKS = 4


@pytest.fixture(scope="module")
def files(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    f32 = nspeed.convert_model("HuggingFaceTB/SmolLM2-135M-Instruct", folder / "f32.gguf")
    for precision in ("q4_0", "q4_k_m"):
        nspeed.quantize_model(f32, folder / f"our-{precision}.gguf", precision=precision, method="rtn")
        llama("quantize", f32, folder / f"their-{precision}.gguf", precision.upper())
    yield {path.stem: path for path in folder.iterdir()}
    shutil.rmtree(folder)


@pytest.fixture
def text(shared_data):
    return shared_data / "text/wiki.test.raw"


@pytest.mark.parametrize("name", ["their-q4_k_m", "our-q4_0"])
def test_perplexity_equals_llama_perplexity(llama, files, text, name):
    printed = llama("perplexity", "-m", files[name], "-f", text, "-c", 512, "--chunks", CHUNKS)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])
    window = ["--ctx_size", 512, "--chunks", CHUNKS, "--score", "second_half"]
    ours = ns_json("perplexity", "-m", files[name], "--dataset", text, *window)["results"][0]["perplexity"]
    print(f"{name}: perplexity {ours:.4f}, by llama-perplexity {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_our_rounding_diverges_no_more_than_llama_quantize_s(files, text):
    names = ["our-q4_0", "their-q4_0", "our-q4_k_m", "their-q4_k_m"]
    options = ["--reference", files["f32"], "--dataset", text, "--chunks", CHUNKS]
    results = ns_json("perplexity", "-m", *(files[name] for name in names), *options)["results"]
    kl = {name: result["kl"] for name, result in zip(names, results, strict=True)}
    print(f"KL: {kl}")
    assert kl["our-q4_0"] <= kl["their-q4_0"]
    assert kl["our-q4_k_m"] <= kl["their-q4_k_m"]
