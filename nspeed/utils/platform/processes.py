"""What only some systems let a process do: fork, look into a library's dependencies, and take a port again at once."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from socket import socket

# The core finds MPI's functions through mpi4py's module, and Windows looks for none in a module's dependencies.
CAN_CALL_MPI = sys.platform != "win32"


def in_forked_children(function: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def allow_rebinding(listener: "socket") -> None:
    """Let a restarted server have its port. Windows does so anyway, and the option would take a live server's there."""
    if sys.platform != "win32":
        from socket import SO_REUSEADDR, SOL_SOCKET

        listener.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
