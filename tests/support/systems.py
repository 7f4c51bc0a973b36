"""Marks for tests of what only some systems have."""

import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
