"""`run_parallel`, the entry to tensor parallelism: rank 0 runs the program, and the other ranks follow it."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from nspeed.errors import OptionError
from nspeed.runtime.parallel.launch import launch

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from nspeed.runtime.parallel.leader import Leader
    from nspeed.runtime.parallel.process_group import ProcessGroup

T = TypeVar("T")

_leader: "Leader | None" = None


def current_leader() -> "Leader | None":
    """None unless this is rank 0, inside `run_parallel`."""
    return None if _leader and _leader.forked else _leader


def run_parallel(main: Callable[[], T], comm: "Intracomm | None" = None) -> T | None:
    """Call `main` on rank 0 and return its result. Each model that it loads is split over all ranks.

    Every rank must call this. The others work for rank 0 until `main` ends, and then return None. `comm` is an mpi4py
    communicator, by default that of all ranks which mpiexec started. Without mpiexec, this only calls `main`.
    """
    global _leader
    if not callable(main):
        raise OptionError(f"run_parallel takes a function to call on rank 0, not {main!r:.60}.")
    if _leader or (launch().ranks if comm is None else comm.size) == 1:
        return main()
    from nspeed.runtime.parallel.leader import Leader
    from nspeed.runtime.parallel.process_group import ProcessGroup, world

    group, owner = ProcessGroup(world() if comm is None else comm), os.getpid()
    try:
        if group.rank:
            _follow(group)
            return None
        _leader = leader = Leader(group)
        try:
            return main()
        finally:
            _leader = None
            leader.dismiss()
    finally:
        if os.getpid() == owner:
            group.comm.Free()


def _follow(group: "ProcessGroup") -> None:
    from nspeed.runtime.parallel.rank import Follower

    # mpiexec passes Ctrl-C and SIGTERM to every rank, and what they mean is for rank 0 to say.
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        Follower(group).follow()
    except BaseException:
        # An ordinary exit would wait for the other ranks, which wait for this one.
        print(f"Rank {group.rank} cannot go on:", traceback.format_exc(), sep="\n", file=sys.stderr, flush=True)
        group.comm.Abort(1)
    finally:
        for number, handler in before.items():
            if handler is not None:
                signal.signal(number, handler)
