"""Starts MPI jobs on this machine's shared memory. Run as a module, it calls one of `rank_jobs` on every rank."""

import os
import pickle
import subprocess
import sys
import sysconfig
from pathlib import Path

_LOCAL = ("-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1")
_TIMEOUT_S = 240  # mpiexec then ends its own ranks.


def start_ranks(ranks, *python_args, env=None):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "MPIEXEC_TIMEOUT": str(_TIMEOUT_S)}
    launcher = Path(sysconfig.get_path("scripts"), "mpiexec")
    return subprocess.Popen(
        [launcher, *_LOCAL, "-n", str(ranks), sys.executable, *map(str, python_args)],
        env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {}),
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


def finish(process, input=None):
    """The exit code, stdout and stderr."""
    stdout, stderr = process.communicate(input, timeout=_TIMEOUT_S + 30)
    return process.returncode, stdout, stderr


def ns_on_ranks(ranks, *args, input=None, env=None):
    return finish(start_ranks(ranks, "-m", "nspeed", *args, env=env), input)


def job_on_ranks(ranks, folder, job, *arguments):
    """What `job(*arguments)` returns on rank 0."""
    (path := folder / f"{job.__name__}-{ranks}.pickle").write_bytes(pickle.dumps((job, arguments)))
    assert finish(start_ranks(ranks, "-m", __name__, path)) == (0, "", "")
    return pickle.loads(path.with_suffix(".result").read_bytes())


if __name__ == "__main__":
    job, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    result = job(*arguments)
    if os.environ["PMI_RANK"] == "0":
        Path(sys.argv[1]).with_suffix(".result").write_bytes(pickle.dumps(result))
