import json

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import nspeed
from nspeed.cli.inspect import command
from support.models.checkpoints import VOCAB_SIZE, reference_model, tiny_checkpoint
from support.models.encoders import save_encoder, save_reranker
from support.weights.foreign_files import foreign_file, stored_as
from support.weights.gguf_files import package_file


def inspect(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=[0, 2])


@pytest.fixture(scope="module")
def converted(checkpoint, tmp_path_factory):
    return nspeed.convert_model(checkpoint, tmp_path_factory.mktemp("files") / "tiny.gguf")


@pytest.fixture
def foreign(tmp_path):
    def fill(writer):
        writer.add_name("[bold red]loud[/] \x1b[2J\x9b31m\u202e :smile:")
        writer.add_context_length(77)
        writer.add_token_list([f"\x1b]0;{index}\x07" for index in range(1000)])
        writer.add_eos_token_id(3)
        writer.add_float32("odd", float("nan"))
        writer.add_float32("eps", 1e-5)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor("[red]w", gguf.quantize(np.ones((3, 64), np.float32), kind), raw_dtype=kind)

    return package_file(tmp_path / "foreign.gguf", fill, "mamba")


def test_json_describes_a_converted_model(checkpoint, converted):
    report = json.loads(inspect(converted, "--json").stdout)
    expected = {
        "architecture": "llama",
        "parameters": reference_model(checkpoint).num_parameters(),
        "file_bytes": converted.stat().st_size,
        "bits_per_weight": 32,
        "context_length": 512,
        "vocab_size": VOCAB_SIZE,
        "has_chat_template": True,
        "has_graph": True,
        "eos_token_ids": [0, 2],
    }
    assert {name: report[name] for name in expected} == expected
    assert "graph" not in report
    assert {tensor["name"]: (tensor["shape"], tensor["bytes"]) for tensor in report["tensors"]} == {
        tensor.name: (tensor.shape[::-1].tolist(), tensor.n_bytes) for tensor in gguf.GGUFReader(converted).tensors
    }


def test_a_quantized_model_shows_its_true_shapes_and_formats(converted, tmp_path):
    small = nspeed.quantize_model(converted, tmp_path / "small.gguf", weight_dtype="int4", group_size=32, method="rtn")
    before, after = (json.loads(inspect(path, "--json").stdout) for path in (converted, small))
    assert after["parameters"] == before["parameters"]
    assert 4.5 < after["bits_per_weight"] < 9
    tensor = next(tensor for tensor in after["tensors"] if tensor["name"] == "blk.0.ffn_up.weight")
    assert (tensor["shape"], tensor["format"]) == ([96, 64], "int4 g32 sym")


def test_an_embedder_and_a_reranker_say_what_they_give(tmp_path, converted):
    settings = {"prompts": {"query": "Find: ", "document": ""}, "default_prompt_name": "query"}
    dense = [{"in_features": 64, "out_features": 24}]
    embedder = nspeed.convert_model(save_encoder(tmp_path / "a", dense=dense, settings=settings), tmp_path / "a.gguf")
    text = " ".join(inspect(embedder).stdout.split())
    assert "Kind: embedder, 24 dimensions, normalised Pooling: mean Prompts: query (default), document" in text
    assert json.loads(inspect(embedder, "--json").stdout)["retrieval"]["prompts"] == settings["prompts"]
    reranker = nspeed.convert_model(save_reranker(tmp_path / "b"), tmp_path / "b.gguf")
    assert "Kind: reranker Pooling: cls Prompts: none" in " ".join(inspect(reranker).stdout.split())
    assert json.loads(inspect(converted, "--json").stdout)["retrieval"] is None


def test_a_checkpoint_folder_works_too(checkpoint):
    assert json.loads(inspect(checkpoint, "--json").stdout)["architecture"] == "llama"


def test_the_graph_has_a_line_for_each_node(converted):
    graph = json.loads(gguf.GGUFReader(converted).fields["nspeed.graph"].contents())
    assert json.loads(inspect(converted, "--graph", "--json").stdout)["graph"] == graph
    lines = [line.strip() for line in inspect(converted, "--graph").stdout.splitlines() if line.startswith("  %")]
    for index, (line, node) in enumerate(zip(lines, graph["entries"]["decoder"]["nodes"], strict=True)):
        assert line.startswith(f"%{index} = {node['op']}(")
        assert all(name in line for name in node.get("weights", {}).values())
    assert "%0 =" not in inspect(converted).stdout


def test_a_file_without_our_graph_is_described(foreign):
    report = json.loads(inspect(foreign, "--json").stdout)
    assert (report["architecture"], report["context_length"], report["eos_token_ids"]) == ("mamba", 77, [3])
    assert (report["parameters"], report["bits_per_weight"], report["has_graph"]) == (192, 4.5, False)
    assert (report["metadata"]["odd"], report["metadata"]["eps"]) == ("nan", 1e-5)
    assert report["metadata"]["tokenizer.ggml.tokens"]["length"] == 1000
    result = inspect(foreign, "--graph")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "has no graph" in result.stderr
    assert "'mamba' is not supported" in report["problem"]


def test_a_split_file_from_llama_cpp_is_described_whole(checkpoint, tmp_path):
    foreign_file(tmp_path / "m.gguf", checkpoint, store=stored_as("Q4_1"), split_max_tensors=9)
    parts = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    report = json.loads(inspect(parts[1], "--graph", "--json").stdout)
    assert report["parameters"] == reference_model(checkpoint).num_parameters()
    assert report["file_bytes"] == sum(part.stat().st_size for part in parts)
    assert {tensor["format"] for tensor in report["tensors"]} == {"q4_1", "f32"}
    assert (report["eos_token_ids"], report["problem"]) == ([0, 2], None)
    assert [node["op"] for node in report["graph"]["entries"]["decoder"]["nodes"]].count("attention") == 2


def test_an_unknown_pre_tokenizer_is_reported(checkpoint, tmp_path):
    result = inspect(foreign_file(tmp_path / "m.gguf", checkpoint, pre="new-kind"))
    assert result.exit_code == 0
    assert "Problem:         The model file's pre-tokenizer 'new-kind' is unknown" in result.stdout


def test_text_from_the_file_stays_text(foreign):
    output = CliRunner().invoke(command, [str(foreign)], color=True).stdout
    assert output.replace("\n", "").isprintable()
    assert r"[bold red]loud[/] \x1b[2J\x9b31m\u202e :smile:" in output
    assert ["[red]w", "3", "x", "64", "q4_0", "108", "bytes"] in [line.split() for line in output.splitlines()]
    assert "(1,000 items)" in output


def test_a_cut_file_exits_1_with_one_message(converted, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(converted.read_bytes()[:-1000])
    result = inspect(tmp_path / "cut.gguf", "--json")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "is cut short" in result.stderr
