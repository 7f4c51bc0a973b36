import codecs
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import nspeed
from nspeed.api.load import FALLBACK_MODEL
from support.commands import SLOW_IMPORTS, assert_refused, ns_json, ns_ok, offline_hub, run_and_list_imports, start_ns
from support.models.checkpoints import reference_model, tiny_checkpoint

PROMPT = "Once upon a time"
TWO_LINES = "Grüße, fox\nand dog"


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def endless_file(tmp_path_factory):
    """A model with a long context, whose end token is too rare to come soon."""
    folder = tmp_path_factory.mktemp("endless")
    tiny_checkpoint(folder, max_position_embeddings=1 << 20, eos_token_id=None)
    return nspeed.convert_model(folder, folder / "endless.gguf")


def first_result(*args, input=None):
    return ns_json("run", *args, input=input)["results"][0]


def test_json_holds_transformers_greedy_tokens_for_each_prompt(checkpoint, f32_file, tokenizer):
    prompts = [PROMPT, "The quick"]
    document = ns_json("run", "-m", f32_file, "-p", prompts[0], "-p", prompts[1], "-n", 12, "-t", 1, "-b", 2)
    for prompt, result in zip(prompts, document["results"], strict=True):
        ids = tokenizer.encode(prompt)
        new = reference_model(checkpoint).generate(torch.tensor([ids]), max_new_tokens=12)[0, len(ids) :].tolist()
        expected = {"text": tokenizer.decode(new), "token_ids": new, "prompt_token_ids": ids, "finish_reason": "length"}
        assert result == expected
    assert document["timings"]["new_tokens"] == 24
    assert min(document["timings"].values()) > 0


def test_plain_output_is_only_the_generated_text(int4_file):
    args = ["run", "-m", int4_file, "-p", PROMPT, "-p", "The quick", "-n", 12]
    first, second = (result["text"] for result in ns_json(*args)["results"])
    result = ns_ok(*args)
    assert result.stdout_bytes.decode() == f"{first}\n\n{second}\n"
    hint, limit = result.stderr.splitlines()
    assert "add --chat" in hint and "2 of 2 outputs at the length limit" in limit


def test_a_folder_runs_like_its_f32_file_and_points_to_quantizing(checkpoint, f32_file):
    from_folder, from_file = (ns_ok("run", "-m", model, "-p", PROMPT, "-n", 8) for model in (checkpoint, f32_file))
    assert from_folder.stdout == from_file.stdout
    assert from_folder.stderr.count("ns-quantize") == 1


@pytest.mark.parametrize("flags", [["--chat"], ["--system", "Be brief."], ["--chat", "--system", "Be brief."]])
def test_chat_ids_are_the_templates(f32_file, tokenizer, flags):
    messages = [{"role": "system", "content": "Be brief."}] if "--system" in flags else []
    messages.append({"role": "user", "content": "Hello"})
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert first_result("-m", f32_file, "-p", "Hello", "-n", 1, *flags)["prompt_token_ids"] == expected


def test_a_stop_text_ends_the_output_before_it(f32_file):
    args = ["-m", f32_file, "-p", PROMPT, "-n", 24]
    text = first_result(*args)["text"]
    stop = next(character for character in text[4:] if character.isalpha())
    result = first_result(*args, "--stop", "never there", "--stop", stop)
    assert (result["text"], result["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_a_full_context_is_said_on_stderr(f32_file):
    args = ["-m", f32_file, "-p", PROMPT, "-n", -1, "-c", 12]
    assert "context of 12 tokens is full" in ns_ok("run", *args).stderr
    assert first_result(*args)["finish_reason"] == "context"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], "auto"), (["--memory-f16"], "f16"), (["--memory-f32"], "f32"), (["--memory-dtype", "BFloat16"], "bf16")],
)
def test_the_cache_type_reaches_the_model(f32_file, monkeypatch, flags, expected):
    seen, real = [], nspeed.Model.from_file
    monkeypatch.setattr(
        nspeed.Model, "from_file", lambda path, **options: seen.append(options) or real(path, **options)
    )
    ns_ok("run", "-m", f32_file, "-p", PROMPT, "-n", 1, "-t", 1, "-b", 3, "-c", 40, "--pin-threads", *flags)
    wanted = {"threads": 1, "context_length": 40, "prompt_chunk": 3, "memory_dtype": expected, "pin_threads": True}
    assert [{name: options[name] for name in wanted} for options in seen] == [wanted]


def test_verbose_output_goes_to_stderr(f32_file, monkeypatch):
    args = ["run", "-m", f32_file, "-p", PROMPT, "-n", 5]
    plain, verbose = ns_ok(*args), ns_ok(*args, "-v")
    monkeypatch.setenv("NEURAL_SPEED_VERBOSE", "1")
    profiled = ns_ok(*args)
    assert plain.stdout == verbose.stdout == profiled.stdout
    assert "decode: 4 tokens" in verbose.stderr
    assert "attention" not in verbose.stderr
    assert "attention" in profiled.stderr


@pytest.mark.parametrize(
    "data",
    [
        TWO_LINES.encode(),
        f"{TWO_LINES}\n".replace("\n", "\r\n").encode("utf-8-sig"),
        f"{TWO_LINES}\n".replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TWO_LINES.encode("utf-16-be"),
        TWO_LINES.encode("utf-32"),
    ],
    ids=["plain", "bom-crlf", "utf16-crlf", "utf16be", "utf32"],
)
def test_files_and_pipes_read_like_typed_text(f32_file, tokenizer, data):
    Path("Prompt.TXT").write_bytes(data)
    expected = tokenizer.encode(TWO_LINES)
    assert first_result("-m", f32_file, "-n", 1, "-f", "Prompt.TXT")["prompt_token_ids"] == expected
    assert first_result("-m", f32_file, "-n", 1, input=data)["prompt_token_ids"] == expected


@pytest.mark.parametrize(
    ("text", "encoding", "named"), [("Café, 5 €", "cp1252", False), ("Да", "cp1251", True), ("Hi", "utf-16-le", True)]
)
def test_other_encodings_read_like_typed_text(f32_file, tokenizer, text, encoding, named):
    Path("a.csv").write_text(f"Nr;Frage\n1;{text}\n", encoding=encoding)
    args = ["-m", f32_file, "-n", 1, *(["--encoding", encoding] if named else [])]
    assert first_result(*args, "-f", "a.csv", "--prompt_field", "Frage")["prompt_token_ids"] == tokenizer.encode(text)
    assert first_result(*args, input=text.encode(encoding))["prompt_token_ids"] == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "data", "word"),
    [
        ("a.txt", "café".encode("utf-16-be"), "--encoding"),
        ("a.txt", b"GGUF\3\0\0\0\1\0\0\0\0\0\0\0", "UTF-8"),
        ("a.txt", codecs.BOM_UTF8 + b"\r\n", "empty"),
        ("a.xlsx", b"PK", ".csv"),
    ],
)
def test_unreadable_prompt_files_are_explained(f32_file, name, data, word):
    Path(name).write_bytes(data)
    assert_refused(["run", "-m", f32_file, "-f", name], 1, name, word)


@pytest.mark.parametrize(
    ("flags", "exit_code", "word"),
    [
        ([], 2, "prompt"),
        (["-p", "a", "-f", "a.txt"], 2, "not both"),
        (["-p", "a", "-n", -2], 2, "-n"),
        (["-p", "a", "-c", 0], 2, "-c"),
        (["-p", "a", "-t", 0], 2, "-t"),
        (["-p", "a", "--memory_dtype", "int3"], 2, "int3"),
        (["-p", "a", "--memory_dtype", "f32", "--memory-f16"], 2, "not both"),
        (["-p", "a", "--numa", "far"], 2, "far"),
        (["-p", "a", "--tokenizer", "./absent"], 1, "absent"),
        (["-f", "absent.txt"], 1, "absent.txt"),
        (["-p", "a", "-p", PROMPT * 9, "-c", 8], 1, "context"),
    ],
)
def test_bad_requests_print_no_text(f32_file, flags, exit_code, word):
    assert_refused(["run", "-m", f32_file, *flags], exit_code, word)


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.GGUF", "ne-q4.bin", "./absent"])
def test_a_mistyped_file_is_never_looked_up_on_the_hub(name, monkeypatch):
    monkeypatch.setattr("nspeed.convert.cached.checkpoint_state", lambda *_, **__: pytest.fail("asked the hub"))
    assert_refused(["run", "-m", name, "-p", "a"], 1, name, "does not exist")


def test_a_cut_model_file_is_explained(f32_file):
    Path("a.gguf").write_bytes(f32_file.read_bytes()[:-1000])
    assert_refused(["run", "-p", "a"], 1, "a.gguf", "cut")


def test_with_no_model_it_takes_the_newest_file_and_no_chat(f32_file, int4_file):
    os.utime(shutil.copy(f32_file, "z.gguf"), (1, 1))
    os.utime(shutil.copy(int4_file, "a.gguf"), (2, 2))
    Path("._a.gguf").write_text("a Mac's attributes")
    result = ns_ok("run", "-p", PROMPT, "-n", 8)
    assert "Using a.gguf" in result.stderr
    assert result.stdout == ns_ok("run", "-m", int4_file, "-p", PROMPT, "-n", 8).stdout


def test_the_fallback_chats_at_int8_and_then_starts_without_the_hub(checkpoint, tmp_path):
    env = offline_hub(tmp_path / "hub", FALLBACK_MODEL, main=checkpoint) | {"NSPEED_CACHE": str(tmp_path / "cache")}
    first, _ = run_and_list_imports("run", "-p", "Hello", "-n", 8, env=env)
    shutil.rmtree(tmp_path / "hub")
    second, imported = run_and_list_imports("run", "-p", "Hello", "-n", 8, env=env)
    assert not imported & SLOW_IMPORTS
    assert not list(Path().glob("*.gguf"))
    int8 = nspeed.quantize_model(checkpoint, weight_dtype="int8", group_size=128)
    assert first == second == ns_ok("run", "-m", int8, "--chat", "-p", "Hello", "-n", 8).stdout


def test_running_imports_nothing_slow(checkpoint, int4_file):
    nspeed.load(checkpoint).close()
    for model in (int4_file, checkpoint):
        _, imported = run_and_list_imports("run", "-m", model, "-p", PROMPT, "-n", 2)
        assert "numpy" in imported
        assert not imported & SLOW_IMPORTS


def test_text_streams_and_ctrl_c_ends_it_quietly(endless_file):
    with start_ns("run", "-m", endless_file, "--chat", "-p", PROMPT, "-t", 1) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)


def test_a_closed_pipe_ends_it_quietly(endless_file):
    with start_ns("run", "-m", endless_file, "--chat", "-p", PROMPT, "-t", 1) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(timeout=60)) == (b"", 141)
