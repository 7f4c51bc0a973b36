"""The ranks of a job, and the messages between rank 0 and the others."""

import atexit
import ctypes
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from nspeed import _native
from nspeed.errors import Error, MissingExtraError
from nspeed.runtime.parallel.launch import launch
from nspeed.utils import system
from nspeed.utils.extras import require
from nspeed.utils.platform.processes import CAN_CALL_MPI

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# A rank spins for longer than rank 0 takes to sample. After that it polls between sleeps, which leaves its core idle.
_SPIN_S = 0.02
_SLEEP_S = 0.001


def _check_system() -> None:
    if not CAN_CALL_MPI:
        raise Error("A model cannot be split over MPI ranks on Windows. Run it without mpiexec, or on Linux.")


def world() -> "Intracomm":
    _check_system()
    require("mpi", "mpi4py")
    import mpi4py

    mpi4py.rc.thread_level = "serialized"  # Any thread may call MPI, but never two at once.
    if starts_here := "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.finalize = False  # A forked child would do it too as it exits, and wait for the other ranks for ever.
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise MissingExtraError("mpi4py found no MPI library. Install one: pip install mpich.") from None
    if starts_here:
        atexit.register(_finalize, os.getpid())
    if MPI.COMM_WORLD.size != launch().ranks:
        raise Error(
            f"The launcher started {launch().ranks} ranks, but MPI sees {MPI.COMM_WORLD.size}. "
            f"Use the mpiexec of the library that mpi4py has loaded, which is {MPI.get_vendor()[0]}."
        )
    return MPI.COMM_WORLD


def _finalize(owner: int) -> None:
    from mpi4py import MPI

    if os.getpid() == owner and not MPI.Is_finalized():
        MPI.Finalize()


class ProcessGroup:
    """Creating one is a collective call, which all ranks must make. It is not for two threads at once."""

    def __init__(self, comm: "Intracomm") -> None:
        _check_system()
        from mpi4py import MPI

        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise Error("MPI was started for one thread only. Set mpi4py.rc.thread_level to 'serialized' or above.")
        self.comm = comm.Dup()
        self.comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # A broken collective leaves the ranks out of step for good.
        self.rank, self.ranks = comm.rank, comm.size
        library = ctypes.CDLL(MPI.__file__)  # Its symbols include those of the MPI that it is linked to.
        start, test = (ctypes.cast(library[f"MPI_{name}"], ctypes.c_void_p) for name in ("Iallgatherv", "Test"))
        handles = self.comm.handle, MPI.FLOAT.handle, MPI._sizeof(self.comm)
        self.channel = _native.Channel(start.value or 0, test.value or 0, *handles, self.rank, self.ranks)

        host, cpus = MPI.Get_processor_name(), set(system.pinning_order())
        places = self.comm.allgather((host, cpus))
        self.hosts: list[str] = [name for name, _ in places]
        self._sharing = [rank for rank, (name, others) in enumerate(places) if name == host and others & cpus]

    def thread_count(self, threads: int | None) -> int:
        """By default, the ranks on a host divide its cores."""
        if threads is not None:
            return system.thread_count(threads)
        return system.default_threads(sharing=len(self._sharing), on_host=self.hosts.count(self.hosts[self.rank]))

    def pinning_order(self, threads: int) -> list[int]:
        """The CPUs to pin this rank's threads to. They start after those of the ranks before it on this host."""
        order = system.pinning_order()
        first = self._sharing.index(self.rank) * threads % len(order)
        return order[first:] + order[:first]

    def broadcast(self, message: object) -> None:
        for rank in range(1, self.ranks):
            self.comm.send(message, rank)

    def receive(self, source: int) -> Any:
        """MPI's own wait would keep a core busy for as long as, say, a person takes to type."""
        started = time.monotonic()
        while (message := self.comm.improbe(source)) is None:
            time.sleep(0 if time.monotonic() - started < _SPIN_S else _SLEEP_S)
        return message.recv()

    def report(self, problem: BaseException | None) -> None:
        """Tell rank 0 whether this rank could do what the last message asked."""
        if isinstance(problem, MemoryError):
            problem = Error("There is not enough memory. Use more hosts, or a smaller model, context or batch.")
        self.comm.send(None if problem is None else str(problem) or type(problem).__name__, 0)

    def first_problem(self) -> Error | None:
        """Collect every other rank's report."""
        reports = {rank: self.receive(rank) for rank in range(1, self.ranks)}
        errors = (Error(f"Rank {rank} on {self.hosts[rank]} failed: {text}") for rank, text in reports.items() if text)
        return next(errors, None)
