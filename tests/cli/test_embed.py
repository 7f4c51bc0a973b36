import json
from pathlib import Path

import numpy as np
import pytest

import nspeed
from support.commands import assert_refused, ns, ns_ok
from support.models.encoders import save_encoder

TEXTS = ["The fox, it said", 'a "quick"\nmodel', "Größe 你好"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_encoder(tmp_path_factory.mktemp("embedder"), settings={"prompts": {"query": "q: "}})
    with nspeed.load(nspeed.convert_model(folder, folder / "e.gguf"), threads=1) as model:
        yield model


def vectors(text):
    return np.array([json.loads(line)["embedding"] for line in text.splitlines()], np.float32)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS), []),
        ("a.json", json.dumps(TEXTS), []),
        ("a.csv", 'id,Body\n1,"The fox, it said"\n2,"a ""quick""\nmodel"\n3,Größe 你好\n', ["--prompt_field", "body"]),
    ],
)
def test_a_file_gives_the_models_vectors_in_both_formats(embedder, name, content, flags):
    Path(name).write_text(content, encoding="utf-8")
    for output in ("v.npy", "v.jsonl"):
        assert ns_ok("embed", "-m", embedder.path, "-f", name, *flags, "-o", output, "-t", 1).stdout == ""
    lines = Path("v.jsonl").read_text()
    assert np.array_equal(np.load("v.npy"), embedder.embed(TEXTS))
    assert np.array_equal(vectors(lines), embedder.embed(TEXTS))
    assert [(row["index"], row["text"]) for row in map(json.loads, lines.splitlines())] == list(enumerate(TEXTS))
    assert {path.name for path in Path().iterdir()} == {name, "v.npy", "v.jsonl"}


def test_flags_pipes_and_lines(embedder):
    command = ["embed", "-m", embedder.path, "-t", 1]
    found = ns_ok(*command, "-p", "a", "-p", "b " * 300, "--truncate", "--prompt_name", "query", "--dimensions", 5)
    assert np.array_equal(vectors(found.stdout), embedder.embed(["a", "b " * 300], "query", 5, truncate=True))
    Path("a.txt").write_text("a\n\nb\n")
    for source in (["-f", "a.txt"], []):
        assert np.array_equal(vectors(ns_ok(*command, *source, input="a\n\nb\n").stdout), embedder.embed(["a\n\nb"]))
        each = ns_ok(*command, *source, "--lines", input="a\n\nb\n")
        assert np.array_equal(vectors(each.stdout), embedder.embed(["a", "", "b"]))


def test_token_ids_lose_their_padding(embedder):
    rows = [embedder.tokenizer.encode(text) for text in TEXTS]
    np.save("ids.npy", [row + [embedder.tokenizer.pad_token_id] * (max(map(len, rows)) - len(row)) for row in rows])
    assert np.array_equal(vectors(ns_ok("embed", "-m", embedder.path, "-f", "ids.npy").stdout), embedder.embed(TEXTS))


@pytest.mark.parametrize(
    ("content", "flags", "code", "words"),
    [
        ("id,text\n1,a\n2," + "b " * 300, ["-o", "old.npy"], 1, ["Text 2 of a.csv", "302 tokens", "--truncate"]),
        ("id,text\n1,a\n2,\n3,b", ["-o", "old.npy"], 1, ["Line 3 of a.csv has no text"]),
        ("id,text\n1,a\n2,\n3,b", [], 1, ["Line 3 of a.csv has no text"]),
        ("id,text\n", [], 1, ["empty"]),
        ("text\na", ["-o", "v.txt"], 2, [".npy or a .jsonl"]),
        ("text\na", ["-p", "a"], 2, ["not both"]),
        ("text\na", ["--dimensions", 999], 2, ["dimensions"]),
        ("text\na", ["--pad_token_id", 0], 2, ["token ids"]),
    ],
)
def test_a_refusal_leaves_the_earlier_output(embedder, content, flags, code, words):
    Path("a.csv").write_text(content)
    Path("old.npy").write_text("earlier")
    assert_refused(["embed", "-m", embedder.path, "-f", "a.csv", *flags], code, *words)


def test_the_input_is_not_replaced(embedder):
    Path("a.jsonl").write_text('{"text": "a"}')
    assert_refused(["embed", "-m", embedder.path, "-f", "a.jsonl", "-o", "a.jsonl"], 1, "overwrite the input")


def test_a_chat_model_is_refused(f32_file):
    assert_refused(["embed", "-m", f32_file, "-p", "a"], 1, "writes text", "ns-run")


@pytest.mark.parametrize(
    "command",
    [["run", "-p", "a"], ["bench"], ["perplexity", "--dataset", "a.txt"], ["export", "--onnx", "out"]],
)
def test_the_other_commands_say_what_an_embedder_is_for(embedder, command):
    Path("a.txt").write_text("the fox " * 600)
    result = ns(*command, "-m", embedder.path)
    assert (result.exit_code, "is an embedder" in result.stderr) == (1, True), result.stderr


def test_inspect_shows_its_graph(embedder):
    assert "pool" in ns_ok("inspect", embedder.path, "--graph").stdout
