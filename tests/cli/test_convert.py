import json
import os
import pty
import shutil
from contextlib import suppress
from pathlib import Path

import gguf
import pytest

import nspeed.convert
from support.commands import assert_refused, ns, ns_ok, start_ns
from support.models.checkpoints import tiny_checkpoint


def matrix_types(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2}


def test_the_default_is_f32_named_after_the_model(checkpoint):
    result = ns_ok("convert", f"{checkpoint}/")
    assert list(Path().iterdir()) == [Path("tiny-1.5M-f32.gguf")]
    assert "tiny-1.5M-f32.gguf" in result.stdout
    assert result.stderr == ""
    assert matrix_types("tiny-1.5M-f32.gguf") == {"F32"}


@pytest.mark.parametrize(("typed", "outtype"), [("F16", "f16"), ("float16", "f16"), ("BFloat16", "bf16")])
def test_types_take_any_case_and_their_long_names(checkpoint, typed, outtype):
    ns_ok("convert", checkpoint, "--outtype", typed, "--format", "gguf")
    assert matrix_types(f"tiny-1.5M-{outtype}.gguf") == {outtype.upper()}


@pytest.mark.parametrize("flag", ["--config-file", "--config_file"])
def test_a_config_file_replaces_the_checkpoints_and_any_suffix_gives_gguf(checkpoint, flag):
    config = json.loads((checkpoint / "config.json").read_text()) | {"max_position_embeddings": 77}
    Path("other.json").write_text(json.dumps(config))
    ns_ok("convert", checkpoint, flag, "other.json", "--outfile", "ne-f32.bin")
    assert gguf.GGUFReader("ne-f32.bin").fields["llama.context_length"].contents() == 77


def test_list_names_the_model_types():
    assert {"llama", "gpt2", "gpt_neox"} <= set(ns_ok("convert", "--list").stdout.split())


@pytest.mark.parametrize(
    ("flags", "exit_code", "words"),
    [
        (["--outtype", "int4"], 2, ["int4", "bf16"]),
        (["--format", "NE"], 2, ["NE"]),
        (["--list"], 2, ["--list"]),
        (["--revision", "v2"], 2, ["revision"]),
        (["--outfile", "nowhere/a.gguf"], 1, ["nowhere"]),
        (["--outfile", "."], 1, ["folder"]),
        (["--outfile", "new/"], 1, ["folder"]),
        (["--config-file", "absent.json"], 1, ["absent.json"]),
    ],
)
def test_bad_flags_write_nothing(checkpoint, flags, exit_code, words):
    assert_refused(["convert", checkpoint, *flags], exit_code, *words)


def test_a_missing_model_is_explained():
    assert_refused(["convert"], 2, "hub id")
    assert_refused(["convert", "./absent"], 1, "absent")


def test_a_damaged_checkpoint_keeps_the_existing_output(checkpoint):
    weights = Path(shutil.copytree(checkpoint, "broken"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    Path("broken-f32.gguf").write_text("precious")
    assert_refused(["convert", "broken"], 1, "model.safetensors")


def test_the_checkpoints_own_files_are_never_overwritten(checkpoint):
    shutil.copytree(checkpoint, "copy")
    assert_refused(["convert", "copy", "--outfile", "copy/model.safetensors"], 1, "overwrite")
    for _ in range(2):
        ns_ok("convert", "copy", "--outfile", "copy/model.bin")


def test_verify_keeps_a_file_that_matches(checkpoint, f32_file):
    result = ns_ok("convert", checkpoint, "--verify", "--outfile", "a.gguf")
    assert "logits" in result.stdout.lower()
    assert list(Path().iterdir()) == [Path("a.gguf")]
    assert Path("a.gguf").read_bytes() == f32_file.read_bytes()


def test_a_failed_verify_keeps_the_existing_file(checkpoint, tmp_path_factory, monkeypatch):
    other = nspeed.convert.open_checkpoint(tiny_checkpoint(tmp_path_factory.mktemp("other"), seed=1))
    monkeypatch.setattr(nspeed.convert, "open_checkpoint", lambda *_, **__: other)
    Path("a.gguf").write_text("precious")
    result = ns("convert", checkpoint, "--verify", "--outfile", "a.gguf")
    assert (result.exit_code, result.stderr.count("Error: ")) == (1, 1)
    assert "logits" in result.stdout.lower()
    assert list(Path().iterdir()) == [Path("a.gguf")]
    assert Path("a.gguf").read_text() == "precious"


def test_a_terminal_gets_a_progress_bar(checkpoint):
    screen, terminal = pty.openpty()
    process = start_ns("convert", checkpoint, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert process.communicate()[0].startswith(b"Wrote")
    assert b"Converting" in shown
    assert b"100%" in shown
