import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nspeed
from nspeed.tools.likelihood import likelihoods
from support.commands import assert_refused, folder_contents, ns_json, ns_ok, run_and_list_imports

PROMPTS = ["Once upon a time there was a small model that lived in a folder. " * 2, "Hello", "The quick brown"]


@pytest.fixture(autouse=True)
def empty_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models(tied_file, export):
    options = {"threads": 1, "context_length": 96}
    with nspeed.load(tied_file, **options) as ours, nspeed.load(export, provider="cpu", **options) as exported:
        yield ours, exported


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"do_sample": True, "seed": 3, "top_k": 20, "num_return_sequences": 2},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"draft": "lookup"},
        {"keep": 4, "min_new_tokens": 60, "max_new_tokens": 60, "no_repeat_ngram_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_search_gives_the_tokens_of_the_model_file(models, options):
    ours, exported = (model.generate(PROMPTS, **{"max_new_tokens": 12} | options) for model in models)
    assert [one.token_ids for result in exported for one in result.sequences] == [
        one.token_ids for result in ours for one in result.sequences
    ]


def test_prefixes_are_reused_and_pages_are_given_back(models):
    ours, exported = models
    exported.reset_cache()
    first, second = (exported.generate(PROMPTS[0], max_new_tokens=3) for _ in range(2))
    assert (first.timings.reused_tokens, second.timings.reused_tokens) == (0, len(first.prompt_token_ids) - 1)
    assert first.token_ids == second.token_ids
    pairs = [([5, 6, 7], [8, 9]), ([5, 6, 7], [9, 10, 11]), ([4] * 40, [1, 2])]
    np.testing.assert_allclose(likelihoods(exported.engine, pairs), likelihoods(ours.engine, pairs), atol=1e-4)
    exported.reset_cache()
    assert exported.engine.pages.pages_in_use == 0


def test_the_graph_runs_by_itself_on_a_padded_batch(models, export):
    session = onnxruntime.InferenceSession(export / "model.onnx", providers=["CPUExecutionProvider"])
    empty = {one.name: np.zeros((2, one.shape[1], 0, one.shape[3]), np.float32) for one in session.get_inputs()[3:]}
    given = {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]], "logits_to_keep": [1]}
    (logits,) = session.run(["logits"], empty | {name: np.array(value) for name, value in given.items()})
    np.testing.assert_allclose(logits[:, 0], [models[0].logits(ids)[-1] for ids in ([5, 6, 7], [8, 9])], atol=1e-4)


def test_the_commands_export_and_chat(tied_file):
    assert "Wrote out/model.onnx" in ns_ok("export", "-m", tied_file, "--onnx", "out").stdout
    Path("out").rename("moved")
    flags = ("--chat", "-p", "Hello", "-n", 8, "--do_sample", "-s", 1, "-t", 1)
    expected = ns_ok("run", "-m", tied_file, *flags).stdout
    stdout, imports = run_and_list_imports("run", "-m", "moved", "--provider", "CPUExecutionProvider", *flags)
    assert stdout == expected
    assert not imports & {"onnx", "torch", "transformers"}
    Path("ids.csv").write_text("0,0,5,6\n7,8,9,10\n")
    results = ns_json("run", "-m", "moved", "-f", "ids.csv", "-n", 1, "-t", 1)["results"]
    assert [result["prompt_token_ids"] for result in results] == [[5, 6], [7, 8, 9, 10]]


def test_what_cannot_be_honoured_is_refused(tied_file, export, models):
    run = ("run", "-m", export, "-p", "Hi", "-t", 1)
    assert_refused((*run, "--provider", "abacus"), 2, "abacus", "CPUExecutionProvider")
    assert_refused((*run, "--memory_dtype", "int8"), 2, "memory_dtype")
    assert_refused((*run, "--pin_threads"), 2, "pin_threads")
    assert_refused((*run, "--numa", "interleave"), 2, "numa")
    assert_refused((*run, "--provider_option", "device_id=1"), 2, "device_id")
    assert_refused((*run, "--provider_option", "device_id"), 2, "NAME=VALUE")
    assert_refused((*run, "-c", 513), 2, "512")
    assert_refused(("run", "-m", tied_file, "-p", "Hi", "--provider", "cpu"), 2, "ns-export")
    with pytest.raises(nspeed.OptionError, match="inputs_embeds"):
        models[1].generate(inputs_embeds=np.zeros((2, 72)))
    with pytest.raises(nspeed.InputError, match="outside the model's vocabulary"):
        models[1].logits([320])


@pytest.mark.parametrize(("started", "words"), [([], "did not start"), (["MockExecutionProvider"], "takes none")])
def test_a_provider_never_gives_way_to_the_cpu_in_silence(started, words, export, monkeypatch):
    class OnTheCpu(onnxruntime.InferenceSession):
        def __init__(self, path, settings, providers, **options):
            super().__init__(path, settings, ["CPUExecutionProvider"], **options)

        def get_providers(self):
            return [*started, "CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "InferenceSession", OnTheCpu)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["MockExecutionProvider", "CPUExecutionProvider"]
    )
    assert_refused(("run", "-m", export, "-p", "Hi", "--provider", "mock", "-t", 1), 1, "MockExecutionProvider", words)


def test_a_damaged_export_is_named(export):
    folder = Path(shutil.copytree(export, "copy"))
    run, (data,) = ("run", "-m", folder, "-p", "Hi", "-t", 1), folder.glob("*.data")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.metadata_props[0].value = "[]"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert_refused(run, 1, "lost its tokenizer")
    data.write_bytes(data.read_bytes()[:5000])
    assert_refused(run, 1, "cannot load")
    data.unlink()
    assert_refused(run, 1, data.name)
    (folder / "model.onnx").write_bytes(model.SerializeToString()[:500])
    assert_refused(run, 1, "cannot load")


def test_an_export_is_replaced_whole_or_not_at_all(tied_file):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nspeed.export_onnx(tied_file, "out", progress=interrupt)
    assert not Path("out").exists()
    nspeed.export_onnx(tied_file, "out")
    Path("out/notes.data").write_text("Mine")
    before = folder_contents(Path("out"))
    with pytest.raises(KeyboardInterrupt):
        nspeed.export_onnx(tied_file, "out", progress=interrupt)
    assert folder_contents(Path("out")) == before
    nspeed.export_onnx(tied_file, "out")
    after = folder_contents(Path("out"))
    assert (len(after), {path.name for path in after.keys() & before.keys()}) == (3, {"model.onnx", "notes.data"})


def test_a_bad_place_is_refused(tied_file):
    Path("model.onnx").write_text("Another tool's")
    command = ("export", "-m", tied_file, "--onnx")
    assert_refused((*command, "."), 1, "would be lost")
    assert_refused((*command, "model.onnx"), 1, "is a file")
    assert_refused((*command, "absent/out"), 1, "does not exist")
    assert_refused((*command, "out", "--compute_dtype", "int4"), 2, "auto or fp32")
    assert_refused(("run", "-m", ".", "--provider", "cpu", "-p", "Hi"), 2, "ns-export")
