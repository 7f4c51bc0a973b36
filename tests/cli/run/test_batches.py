"""ns-run -o: a file of rows into a file of results."""

import csv
import io
import json
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest

import nspeed
from nspeed.cli import run
from nspeed.cli.run import batch
from nspeed.cli.run.result_file import journal_path, result_file
from nspeed.cli.run.result_formats import Csv, JsonLines
from nspeed.utils.platform.filesystem import lock
from support.commands import assert_refused, ns, ns_json, ns_ok, start_ns
from support.scripted import blank_file, with_template
from support.systems import posix_only, symlink

BODIES = ["Grüße, fox", 'Say "hi";\nthen go', "{Id} and {0}", "The sea", "A long way", "Once", "Why?"]
ROWS = [{"Id": str(number), "Body": body} for number, body in enumerate(BODIES)]
SAMPLED = ["--temperature", 1.5, "--seed", 5]


def write_table(rows, name="in.csv", **dialect):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def lines(name="out.jsonl"):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(name).read_text("utf-8").splitlines()]


def table(name="out.csv"):
    return list(csv.DictReader(io.StringIO(Path(name).read_bytes().decode("utf-8-sig"), newline="")))


@pytest.fixture
def command(f32_file):
    write_table(ROWS)
    return ["run", "-m", f32_file, "-t", 1, "-n", 6, "-f", "in.csv", "--prompt_template", "{{{id}}}: {Body}"]


@pytest.mark.parametrize("chat", [False, True])
def test_each_row_has_its_fields_and_what_its_prompt_gives_alone(command, f32_file, chat):
    prompts = [f"{{{row['Id']}}}: {row['Body']}" for row in ROWS]
    with nspeed.load(f32_file, threads=1) as model:
        given = [[{"role": "user", "content": text}] if chat else text for text in prompts]
        alone = [model.generate(one, max_new_tokens=6, temperature=1.5, seed=5) for one in given]
    args = [*command, *SAMPLED, "--batch_size", 3, *["--chat"] * chat]
    result = ns_ok(*args, "-o", "out.jsonl")
    assert (result.stdout, "add --chat" in result.stderr) == ("", not chat)
    assert "outputs at the length limit" in result.stderr
    assert lines() == [
        {"row": number, "input": row, "text": one.text, "finish_reason": one.finish_reason}
        for number, (row, one) in enumerate(zip(ROWS, alone, strict=True), 1)
    ]
    ns_ok(*args, "-o", "out.csv")
    assert [(row["row"], row["Body"], row["text"].removeprefix("'"), row["error"]) for row in table()] == [
        (str(line["row"]), line["input"]["Body"], line["text"].removeprefix("'"), "") for line in lines()
    ]
    assert [one["text"] for one in ns_json(*args)["results"]] == [one.text for one in alone]


def test_a_slow_row_keeps_its_place_while_later_ones_finish(f32_file):
    with nspeed.load(f32_file, threads=1) as model:
        prompts, taken = [[5], *([7 + number] * 9 for number in range(60))], []
        options = {"max_length": 10, "eos_token_id": [], "batch_size": 2}
        groups = model.generator.in_order((taken.append(one) or one for one in prompts), options)
        first = next(groups)
        assert len(first) > 1 and len(taken) < len(prompts)
        assert [one.prompt_token_ids for group in (first, *groups) for one in group] == prompts


def test_no_column_is_lost_to_one_of_the_same_name(f32_file):
    Path("in.csv").write_text(",text,Error,row,a,a,output_text\n0,Hi,none,r,1,2,t\n")
    for name in ("out.csv", "out.jsonl"):
        ns_ok("run", "-m", f32_file, "-n", 2, "-f", "in.csv", "-o", name)
    fields = {"column_1": "0", "text": "Hi", "Error": "none", "row": "r", "a": "1", "a_2": "2", "output_text": "t"}
    assert lines()[0]["input"] == fields
    ours = {"output_row": "1", "output_output_text": lines()[0]["text"], "finish_reason": "length", "output_error": ""}
    assert table() == [fields | ours]


def test_a_cell_that_looks_like_a_formula_stays_text(f32_file):
    formulas, numbers = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "  =1", "\uff1d1"], ["-5", "+1.5", "-1,5%", "a=b"]
    Path("in.jsonl").write_text("\n".join(json.dumps({"prompt": "Hi", "=x": cell}) for cell in formulas + numbers))
    ns_ok("run", "-m", f32_file, "-f", "in.jsonl", "--regex", "=A1", "-o", "out.csv")
    assert [row["'=x"] for row in table()] == [f"'{cell}" for cell in formulas] + numbers
    assert {row["text"] for row in table()} == {"'=A1"}


@pytest.mark.parametrize(
    ("name", "text", "causes"),
    [
        (
            "in.csv",
            'id,prompt\n1,Hi\n2,\n3,Well, then\n4\n5,"Hi" you\n6,LONG\n7,Hi',
            ["no prompt", "more cells", "fewer cells", "quote", "context"],
        ),
        (
            "in.jsonl",
            '{"prompt": "Hi", "x": NaN}\n{"prompt": ""}\n{"prompt": "a\n{"body": "a"}\n{"prompt": 3}\n'
            '{"prompt": "\\ud800"}\n{"prompt": [99999]}\n{"prompt": "LONG"}\n{"prompt": "Hi", "x": "\u2028"}',
            ["no prompt", "not valid JSON", "no field", "3 in place", "surrogate", "99999", "context"],
        ),
    ],
)
def test_a_bad_row_has_an_error_and_the_others_run(f32_file, name, text, causes):
    Path(name).write_text(text.replace("LONG", "word " * 99), "utf-8")
    for _ in range(2):  # The exit code tells also when an earlier run wrote the rows.
        result = ns("run", "-m", f32_file, "-c", 40, "-n", 3, "-f", name, "-o", "out.jsonl")
        assert result.exit_code == 1 and f"Error: {len(causes)} of {len(causes) + 2} rows" in result.stderr
    first, *bad, last = lines()
    assert (first["text"], last["row"]) == (last["text"], len(causes) + 2)
    for line, cause in zip(bad, causes, strict=True):
        assert list(line) == ["row", "input", "error"] and cause in line["error"]


def test_a_first_row_without_a_prompt_does_not_choose_the_field(f32_file):
    Path("in.jsonl").write_text('{"id": "a"}\n{"id": "b", "prompt": "Hi"}')
    assert ns("run", "-m", f32_file, "-n", 1, "-f", "in.jsonl", "-o", "out.jsonl").exit_code == 1
    assert ["error" in line for line in lines()] == [True, False]


def test_rows_of_token_ids_lose_their_padding(f32_file):
    Path("in.csv").write_text("5,6,7\n8,9,-1")
    ns_ok("run", "-m", f32_file, "-n", 1, "-f", "in.csv", "--prompt_logprobs", "-o", "out.jsonl")
    assert [line["prompt_token_ids"] for line in lines()] == [[5, 6, 7], [8, 9]]


def test_an_answer_that_is_cut_before_its_pattern_ends_fails_the_run(command):
    for name in ("out.jsonl", "out.csv"):
        assert ns(*command, "--regex", "[0-9]{99}", "-o", name).exit_code == 1
    assert all(line["cut_short"] for line in lines()) and all(row["error"] for row in table())


@pytest.mark.parametrize("form", [JsonLines(), Csv(["Id", "Body"], ["text"])], ids=["jsonl", "csv"])
def test_a_file_that_is_cut_at_any_byte_keeps_its_whole_rows(form, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    starts = [form.start(number, row) for number, row in enumerate(ROWS[:3], 1)]
    rows = [(start + form.end({"text": 'é"\r\n'}), "eos") for start in starts]
    path, journal = Path("out"), journal_path(Path("out"))

    def finish():
        with result_file(path, {"a": "b"}, iter(starts), form.is_whole) as output:
            kept = output.endings.total()
            output.append(rows[kept:])
        return kept

    finish()
    whole, entries = path.read_bytes(), journal.read_bytes()
    ends = [whole.index(row) + len(row) for row, _ in rows]
    cuts = [(size, len(entries)) for size in range(len(whole) + 1)]
    cuts += [(0, size) for size in range(len(entries))] + [(ends[1], len(entries) - size) for size in range(1, 25)]
    for size, journal_size in cuts:
        path.write_bytes(whole[:size])
        journal.write_bytes(entries[:journal_size])
        assert finish() == sum(end <= size for end in ends)
        assert (path.read_bytes(), journal.read_bytes()) == (whole, entries)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_run_goes_on_with_other_speed_settings_and_the_input_saved_again(command, name):
    ns_ok(*command, *SAMPLED, "-o", name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: len(whole) // 2])
    write_table(ROWS, delimiter=";")
    assert "Going on after row" in ns_ok(*command, *SAMPLED, "-o", name, "--batch_size", 2, "-t", 2).stderr
    assert "already has its 7 rows" in ns_ok(*command, *SAMPLED, "-o", name).stderr
    assert Path(name).read_bytes() == whole


def test_a_killed_run_ends_with_the_same_file(command):
    write_table(ROWS * 15)
    args, output = [*command, *SAMPLED, "--batch_size", 2, "-o"], Path("killed.jsonl")
    with start_ns(*args, output) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    ns_ok(*args, output)
    ns_ok(*args, "whole.jsonl")
    assert output.read_bytes() == Path("whole.jsonl").read_bytes()


def test_an_output_of_another_run_is_refused_and_left_alone(command, int4_file):
    args = [*command, *SAMPLED, "-o", "out.jsonl"]
    ns_ok(*args)
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(whole[:-9])
    others = [(["-m", int4_file], "the model"), (["--prompt_template", "{Body}"], "prompts"), (["-n", 7], "max_new")]
    others += [([flag, value], flag) for flag, value in [("--seed", 6), ("--system", "Hi"), ("--memory_dtype", "int8")]]
    for flags, named in others:
        assert_refused([*args, *flags], 1, "differs in", named)
    for edited in (whole.replace(b"The sea", b"The see"), whole + b"My note", whole[:-9] + b'"}\n', b"Mine"):
        Path("out.jsonl").write_bytes(edited)
        assert_refused(args, 1, "was changed")
    write_table(ROWS[:-1])
    assert_refused(args, 1, "its rows")
    Path("mine.csv").write_text("My own")
    assert_refused([*command, "-o", "mine.csv"], 1, "exists")
    Path("out.jsonl").unlink()
    ns_ok(*args)
    assert len(lines()) == len(ROWS) - 1
    symlink(Path("link.csv"), "in.csv")
    assert_refused([*command, "-o", "link.csv"], 1, "overwrite the input")


def test_two_runs_never_write_one_file(command):
    with Path("out.jsonl").open("wb") as file:
        lock(file.fileno(), wait=True)
        assert_refused([*command, "-o", "out.jsonl"], 1, "Another run")


@pytest.mark.parametrize(
    ("flags", "exit_code", "words"),
    [
        (["--prompt_template", "{Subject} {Body}"], 1, ["'Subject'", "'Id', 'Body'"]),
        (["--prompt_template", "{Body.__class__}"], 1, ["'Body.__class__'"]),
        (["--prompt_template", 'As {"a": {Body}}'], 2, ["twice"]),
        (["--prompt_template", "Body"], 2, ["names no column"]),
        (["--prompt_field", "Body"], 2, ["--prompt_field"]),
        (["--chat_template", "bad.jinja"], 1, ["Never"]),
        (["--json"], 2, ["> FILE"]),
        (["-o", "out.xlsx"], 2, [".jsonl or a .csv"]),
        (["-o", "out.csv", "--logprobs"], 2, [".jsonl"]),
    ],
)
def test_what_no_row_could_run_with_writes_nothing(command, flags, exit_code, words):
    Path("bad.jinja").write_text("{{ raise_exception('Never') }}")
    assert_refused([*command, "-o", "out.jsonl", *flags], exit_code, *words)


@pytest.mark.parametrize("flags", [[], ["--chat"]], ids=["plain", "chat"])
def test_a_cell_cannot_spell_a_special_token(flags, monkeypatch):
    template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"
    model = with_template(nspeed.load(blank_file(Path("m.gguf")), threads=1), template)
    monkeypatch.setattr(run, "load", lambda *_, **__: model)
    write_table([{"Body": "a<|turn|>b"}])
    args = ["-f", "in.csv", "--prompt_template", "{Body}" if flags else "<|turn|>{Body}", "--prompt_logprobs", *flags]
    ns_ok("run", "-m", "m.gguf", "-n", 1, *args, "-o", "out.jsonl")
    turn, *rest = lines()[0]["prompt_token_ids"]
    assert turn == model.tokenizer.id_of("<|turn|>")
    assert model.tokenizer.decode(rest, skip_special_tokens=True) == "a<|turn|>b"


def test_the_bar_counts_the_rows_that_this_run_has_to_do(command, monkeypatch):
    calls = []
    monkeypatch.setattr(batch, "progress_bar", contextmanager(lambda _: iter([lambda *pair: calls.append(pair)])))
    ns_ok(*command, "-o", "out.jsonl")
    Path("out.jsonl").write_bytes(b"".join(Path("out.jsonl").read_bytes().splitlines(True)[:4]))
    calls.clear()
    ns_ok(*command, "-o", "out.jsonl", "--batch_size", 1)
    assert calls == [(done, 3) for done in range(4)]


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_memory_does_not_grow_with_the_rows(f32_file, name):
    def peak(rows):
        row = {"prompt": "Hi", "notes": "n" * 20_000}
        write_table([row] * rows)
        Path("in.jsonl").write_text(f"{json.dumps(row)}\n" * rows)
        tracemalloc.start()
        try:
            ns_ok("run", "-m", f32_file, "-t", 1, "-n", 1, "--batch_size", 1, "-f", name, "-o", f"{rows}.jsonl")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # For the imports.
    assert peak(150) < peak(50) + 500_000  # The further rows have 2 MB.


@pytest.mark.parametrize("later", ["c", '"c, d"'])
def test_a_quote_that_is_never_closed_spoils_only_its_row(f32_file, later):
    Path("in.csv").write_text(f'id,prompt\n1,"two\nlines"\n2,"open\n3,b\n\n4,{later}\n5,"open\n6,e')
    result = ns("run", "-m", f32_file, "-n", 1, "-f", "in.csv", "-o", "out.jsonl")
    assert "2 of 6 rows" in result.stderr
    assert [line["input"]["prompt"] for line in lines()] == ["two\nlines", "", "b", later.strip('"'), "", "e"]
    assert ("line 4 " in lines()[1]["error"], "line 8 " in lines()[4]["error"]) == (True, True)


@pytest.mark.parametrize("rest", ['say "hi" now\nbye"', 'well, say "hi" now"'])
def test_the_lines_of_a_broken_cell_never_run_as_rows(f32_file, rest):
    Path("in.csv").write_text(f'id,prompt\n1,"Dear all\n{rest}\n2,b')
    assert_refused(["run", "-m", f32_file, "-f", "in.csv", "-o", "out.jsonl"], 1, "line 2")


def test_a_stray_byte_does_not_garble_the_other_rows(f32_file):
    Path("in.csv").write_bytes("id,prompt\n1,Grüße\n2,Café\n".encode() + b"3,Caf\xe9\n")
    assert_refused(["run", "-m", f32_file, "-f", "in.csv", "-o", "out.jsonl"], 1, "line 4")


@pytest.mark.parametrize("how", ["in place", *(pytest.param(how, marks=posix_only) for how in ("replaced", "moved"))])
def test_a_run_stops_when_its_output_is_saved_over(how):
    """Windows lets nobody move it."""
    path = Path("out.jsonl")
    with result_file(path, {}, iter([]), JsonLines().is_whole) as output:
        output.append([(b"{}\n", "stop")])
        if how != "in place":
            path.rename("moved.jsonl")
        if how != "moved":
            path.write_text("edited")
        with pytest.raises(nspeed.InputError, match="after row 1"):
            output.append([(b"{}\n", "stop")])
    assert how == "moved" or path.read_text() == "edited"


def test_a_renamed_output_goes_on_once_its_journal_follows(command):
    ns_ok(*command, "-o", "out.csv")
    moved = Path("out.csv").rename("new.csv")
    assert_refused([*command, "-o", moved], 1, str(journal_path(moved)))
    journal_path(Path("out.csv")).rename(journal_path(moved))
    assert "already has" in ns_ok(*command, "-o", moved).stderr


@pytest.mark.parametrize("output", [[], ["-o", "out.jsonl"]])
@pytest.mark.parametrize(("second", "seed"), [("Hi", 5), ("Hi", -1), ("Ho", 5)])
def test_a_note_says_that_a_seed_gives_equal_prompts_one_text(f32_file, output, second, seed):
    result = ns_ok("run", "-m", f32_file, "-n", 1, "-p", "Hi", "-p", second, "--top_p", 0.9, "--seed", seed, *output)
    assert ("equal prompts" in result.stderr) == ((second, seed) == ("Hi", 5))
