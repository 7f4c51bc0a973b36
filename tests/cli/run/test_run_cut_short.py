"""A script must not take half a JSON document for a whole one."""

import json

import pytest

from support.commands import ns, ns_ok

SCHEMA = ("--json_schema", '{"const": {"A": "XYZXYZXYZXYZXYZ"}}')
WHOLE = '{"A": "XYZXYZXYZXYZXYZ"}'
MODES = {
    "plain": (["-p", "Hi"], None),
    "batch": (["-p", "Hi", "-p", "Ho"], None),
    "samples": (["-p", "Hi", "--do_sample", "--num_return_sequences", 2], None),
    "conversation": (["-i"], "Hi\n"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("limit", "way_on"), [(["-n", 8], "-n"), (["-c", 24], "-c"), (["--stop", "}"], "--stop")])
def test_a_limit_fails_the_run_after_what_it_has_is_printed(f32_file, mode, limit, way_on):
    args, typed = MODES[mode]
    result = ns("run", "-m", f32_file, *SCHEMA, *args, *limit, input=typed)
    assert result.exit_code == 1
    assert result.stdout.startswith('{"') and WHOLE not in result.stdout
    assert way_on in result.stderr.splitlines()[-1].removeprefix("Error: ")


def test_the_json_says_which_output_was_cut(f32_file):
    args = ("run", "-m", f32_file, *SCHEMA, "-p", "Hi", "-p", "X" * 20, "-c", 32, "--json")
    result = ns(*args)
    assert result.exit_code == 1
    assert [one.get("cut_short") for one in json.loads(result.stdout)["results"]] == [None, True]
    assert "1 of 2 outputs" in result.stderr


def test_output_that_ends_right_at_the_limit_or_has_no_constraint_is_whole(f32_file):
    assert ns_ok("run", "-m", f32_file, "-p", "Hi", "--regex", "XYZ", "-n", 3, "--stop", "Z!").stdout == "XYZ\n"
    ns_ok("run", "-m", f32_file, "-p", "Hi", "-n", 3)
