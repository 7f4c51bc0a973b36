"""ns-run, ns-bench and ns-perplexity on models that take images."""

import json

import pytest

import nspeed
from support.commands import SLOW_IMPORTS, assert_refused, ns, ns_json, ns_ok, run_and_list_imports
from support.models import vision
from support.models.checkpoints import tiny_checkpoint
from support.models.vision import picture

SHORT = ("-n", 5, "--min_new_tokens", 5, "-t", 1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for make in (vision.idefics3, vision.git, tiny_checkpoint):
        make(folder / make.__name__)
        nspeed.convert_model(folder / make.__name__, folder / f"{make.__name__}.gguf")
    for number in (1, 2):
        picture(number).save(folder / f"{number}.png")
    (folder / "empty.png").touch()
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


def expected(prompt, images, name="idefics3", **options):
    with nspeed.load(f"{name}.gguf", threads=1) as model:
        return model.generate(prompt, images=images, max_new_tokens=5, min_new_tokens=5, **options)


def test_every_prompt_gets_all_of_the_images():
    flags = ("--image", "1.png", "--image", "2.png", "--image_size", 30, "-p", "fox", "-p", "dog")
    results = ns_json("run", "-m", "idefics3.gguf", *flags, *SHORT)["results"]
    for found, text in zip(results, ("fox", "dog"), strict=True):
        wanted = expected([{"role": "user", "content": text}], ["1.png", "2.png"], image_size=30)
        assert (found["prompt_token_ids"], found["token_ids"]) == (wanted.prompt_token_ids, wanted.token_ids)


def test_a_file_of_results_belongs_to_its_image(tmp_path):
    args = ["run", "-m", "idefics3.gguf", "-p", "fox", *SHORT, "-o", output := tmp_path / "out.jsonl", "--image"]
    ns_ok(*args, "1.png")
    assert json.loads(output.read_bytes())["text"] == expected("fox", ["1.png"]).text
    assert_refused([*args, "2.png"], 1, "differs in --image")


@pytest.mark.parametrize(("name", "prompt"), [("git", ""), ("idefics3", "Describe this image.")])
def test_an_image_needs_no_prompt(name, prompt):
    result = ns_ok("run", "-m", f"{name}.gguf", "--image", "1.png", *SHORT)
    assert result.stdout_bytes.decode() == expected(prompt, "1.png", name).text + "\n"


def test_a_conversation_keeps_its_images_and_takes_more():
    flags = ("-m", "idefics3.gguf", "-i", "--image", "1.png", *SHORT)
    report = ns_json("run", *flags, input="fox\n/image '2.png'\ndog\n")
    first, second = report["results"]
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "fox"}]},
        {"role": "assistant", "content": first["text"]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "dog"}]},
    ]
    assert second["token_ids"] == expected(chat, ["1.png", "2.png"]).token_ids
    assert report["timings_by_prompt"][1]["reused_tokens"] >= len(first["prompt_token_ids"]) - 1


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (("run", "-m", "tiny_checkpoint.gguf", "--image", "1.png", "-p", "Hi"), 1, "cannot take images"),
        (("bench", "-m", "tiny_checkpoint.gguf", "--image", "1.png", "-p", 4), 1, "cannot take images"),
        (("bench", "-m", "idefics3.gguf", "--image", "1.png", "-p", 510), 1, "needs a context"),
        (("run", "-m", "idefics3.gguf", "--image", "empty.png", "-p", "Hi"), 1, "empty.png is empty"),
        (("run", "-m", "idefics3.gguf", "--image", "none.png", "-p", "Hi"), 1, "none.png cannot be read"),
        (("run", "-m", "idefics3.gguf", "--image", "1.png", "-p", "<image><image>"), 1, "2 times, for 1 image"),
        (("run", "-m", "idefics3.gguf", "--image", "1.png", "-p", "Hi", "-c", 20), 1, "the context holds 20"),
        (("run", "-m", "git.gguf", "--image", "1.png", "--image", "2.png"), 1, "takes one image"),
        (("run", "-m", "git.gguf", "--image", "1.png", "--image_size", 24), 2, "Leave image_size out"),
        (("run", "-m", "idefics3.gguf", "-p", "Hi", "--image_size", 24), 2, "only with --image"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, code, words):
    assert_refused(flags, code, words)


def test_a_conversation_with_a_text_model_refuses_an_image():
    result = ns("run", "-m", "tiny_checkpoint.gguf", "-i", input="/image 1.png\n")
    assert result.exit_code == 1
    assert "cannot take images" in result.stderr


def test_images_need_no_torch():
    _, imported = run_and_list_imports("run", "-m", "git.gguf", "--image", "1.png", *SHORT, "--json")
    assert "PIL" in imported
    assert not imported & SLOW_IMPORTS


@pytest.mark.parametrize(("name", "tokens"), [("git", 17), ("idefics3", 7)])
def test_bench_times_the_tower_in_every_run(name, tokens, monkeypatch):
    monkeypatch.setattr("nspeed.tools.bench.run.measure_limits", lambda threads: {"read_gb_s": 1.0, "int8_gops": 1.0})
    flags = ("bench", "-m", f"{name}.gguf", "--image", "1.png", "-p", 8, "-n", 2, "-t", 1, "--num_iter", 1)
    flags += ("--image_size", 24) * (name == "idefics3")
    (row,) = ns_json(*flags, "--batch_size", 2, "--profile")["results"]
    assert row["media_tokens"] == tokens
    assert 0 < row["encode_ms"] < row["first_token_ms"]
    assert row["prefill_tokens_s"] == pytest.approx(2 * (8 + tokens) / row["first_token_ms"] * 1000)
    assert "image attention" in row["profile"]["prefill"]
    assert "image attention" not in row["profile"]["decode"]
    assert "Encode ms" in ns_ok(*flags).stdout


@pytest.mark.parametrize("name", ["git", "idefics3"])
def test_perplexity_scores_text_alone(name, files):
    (files / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    (row,) = ns_json("perplexity", "-m", f"{name}.gguf", "--dataset", "text.txt", "--ctx_size", 32, "-t", 1)["results"]
    assert 1 < row["perplexity"] < 1e5
