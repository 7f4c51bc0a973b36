"""The README's examples, word for word, on a tiny model. .ci/packages runs them on a real one."""

import re
import tomllib

from nspeed.api.load import FALLBACK_MODEL
from support.commands import ns_ok
from support.models.checkpoints import tiny_checkpoint
from support.readme import README, examples

TEXT = README.read_text(encoding="utf-8")
PROJECT = tomllib.loads(README.with_name("pyproject.toml").read_text())["project"]


def test_each_example_runs_and_prints_a_result(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path / "cache"))
    commands = list(examples(TEXT))
    # A folder wins over the hub id of the same name.
    for hub_id in {FALLBACK_MODEL, *(args[0] for program, *args in commands if program == "ns-convert")}:
        tiny_checkpoint(tmp_path / hub_id, eos_token_id=None)
    for program, *args in commands:
        if program == "python":
            exec(args[-1], {"__name__": "__main__"})
            assert capsys.readouterr().out.strip()
        else:
            assert program in PROJECT["scripts"]
            assert ns_ok(*program.split("-")[1:], *args).stdout.strip()
    assert {command[0] for command in commands} >= {"ns-convert", "ns-quantize", "ns-run", "python"}


def test_it_names_each_extra_that_a_user_can_install():
    named = {extra for extras in re.findall(r"\.\[([\w,]+)\]", TEXT) for extra in extras.split(",")}
    assert named == PROJECT["optional-dependencies"].keys() - {"lint"}
