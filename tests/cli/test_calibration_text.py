from pathlib import Path

from support.commands import assert_refused, ns_ok


def test_a_text_in_a_named_encoding_calibrates_as_in_utf_8(f32_file):
    args = ["quantize", f32_file, "--method", "gptq", "--calib_iters", 2, "--calib_len", 32, "--nthread", 1]
    for encoding, flags in [("utf-8", []), ("cp1251", ["--encoding", "cp1251"])]:
        Path("text.txt").write_text("Съешь ещё этих мягких булок, да выпей чаю. " * 4, encoding=encoding)
        ns_ok(*args, "--calib", "text.txt", *flags, "--out_file", f"{encoding}.gguf")
    assert Path("cp1251.gguf").read_bytes() == Path("utf-8.gguf").read_bytes()


def test_an_encoding_needs_a_text(f32_file):
    assert_refused(["quantize", f32_file, "--method", "gptq", "--encoding", "cp1251"], 2, "encoding", "calib")
