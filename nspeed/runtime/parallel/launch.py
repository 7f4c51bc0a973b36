"""What a launcher such as mpiexec tells a process. Reading it needs no MPI."""

import os
from typing import NamedTuple

# Those of MPICH and its relatives, and of Open MPI.
_VARIABLES = (
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
)


class Launch(NamedTuple):
    ranks: int = 1
    rank: int = 0
    is_first_on_host: bool = True


def launch() -> Launch:
    for names in _VARIABLES:
        ranks, rank, on_host = (os.environ.get(name, "") for name in names)
        if ranks.isdecimal() and rank.isdecimal():
            return Launch(int(ranks), int(rank), (on_host or rank) == "0")
    return Launch()
