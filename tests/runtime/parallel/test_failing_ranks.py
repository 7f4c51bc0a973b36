import numpy as np
import pytest

import nspeed
from nspeed.utils import system
from support import rank_jobs
from support.ranks import finish, job_on_ranks, start_ranks


def test_an_error_on_any_rank_is_raised_on_rank_0_and_the_job_can_go_on(tmp_path, f32_file, int4_file, model):
    found = job_on_ranks(2, tmp_path, rank_jobs.mishaps, f32_file, int4_file)
    for name, cause in (
        ("missing", "missing.gguf does not exist"),
        ("different", "not the same"),
        ("isa", "NSPEED_ISA"),
    ):
        assert found[name].startswith("Error: Rank 1 on ")
        assert cause in found[name]
    recovered = {"memory": "not enough memory", "interrupt": "KeyboardInterrupt", "refused": "lacks pages"}
    for name, cause in recovered.items():
        assert cause in found[name][0]
        np.testing.assert_array_equal(found[name][1], model.logits(rank_jobs.PROMPT))
    assert "inside run_parallel" in found["late"]
    assert found["threads"] == max(1, system.default_threads() // 2)


def test_a_rank_that_dies_ends_the_job_with_a_message(f32_file):
    script = "import sys; from support.rank_jobs import die_in_a_step; die_in_a_step(sys.argv[1])"
    code, stdout, stderr = finish(start_ranks(2, "-c", script, f32_file))
    assert code != 0
    assert (stdout + stderr).count("Killed (signal 9)") == 1
    assert "Traceback" not in stderr


def test_without_a_launcher_main_is_simply_called():
    assert nspeed.run_parallel(lambda: 7) == 7
    with pytest.raises(nspeed.OptionError, match="a function"):
        nspeed.run_parallel("model.gguf")


def test_a_child_of_rank_0_leaves_the_other_ranks_alone_and_exits(f32_file, tmp_path):
    assert job_on_ranks(2, tmp_path, rank_jobs.fork_a_child, f32_file) == (7, True)
