"""For tests of what only some systems have."""

import sys
from contextlib import suppress

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def symlink(link, target):
    """The rest of the test is skipped without one. Windows asks for a privilege, and Wine makes none."""
    with suppress(OSError):
        link.symlink_to(target)
    if not link.is_symlink():
        assert sys.platform == "win32"
        pytest.skip("needs symbolic links")
