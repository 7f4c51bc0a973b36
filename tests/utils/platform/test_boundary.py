"""The rest of the package leaves to the platform layer whatever differs between systems."""

import ast
import re
from pathlib import Path

import pytest

import nspeed

PACKAGE = Path(nspeed.__file__).parent
MODULES = {"_winapi", "fcntl", "grp", "locale", "mmap", "msvcrt", "multiprocessing", "platform", "pty", "pwd"}
MODULES |= {"resource", "select", "shlex", "subprocess", "termios", "winreg"}
PORTABLE_IN_OS = """
    PathLike SEEK_END W_OK X_OK O_WRONLY access devnull dup dup2 environ fdopen fsdecode fsencode fspath fstat fsync
    getpid listdir lstat open path sep utime
"""
PORTABLE = {
    "os": set(PORTABLE_IN_OS.split()),
    "signal": {"SIGINT", "SIGTERM", "SIG_IGN", "getsignal", "raise_signal", "signal"},
}
NAMES = {"platform", "st_ctime", "st_ctime_ns", "st_uid", "windll", "WinDLL", "SO_REUSEADDR", "chmod"}


def offences(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (one.name for one in names if one.name in MODULES)
            case ast.ImportFrom(module, names) if module in PORTABLE:
                yield from (one.name for one in names if one.name not in PORTABLE[module])
            case ast.ImportFrom(module) if module in MODULES:
                yield module
            case ast.Attribute(ast.Name(module), name) if module in PORTABLE and name not in PORTABLE[module]:
                yield f"{module}.{name}"
            case ast.Attribute(attr=name) if name in NAMES:
                yield name
            case ast.Constant(str(text)) if re.match(r"/?(proc|sys)/|/(dev|tmp)\b", text):
                yield text
            case ast.Call() if uses_the_locales_encoding(node):
                yield ast.unparse(node)


def uses_the_locales_encoding(call):
    if any(keyword.arg == "encoding" for keyword in call.keywords):
        return False
    match call.func, call.args:
        case (ast.Attribute(attr="read_text"), []) | (ast.Attribute(attr="write_text"), [_]) | (ast.Name("open"), [_]):
            return True
        case (ast.Name("open"), [_, ast.Constant(mode)]) | (ast.Attribute(attr="open"), [ast.Constant(mode)]):
            return "b" not in mode
    return False


def test_no_other_module_has_a_call_that_differs_between_systems():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "utils/platform"]
    assert len(paths) > 100
    assert [(path.name, found) for path in paths for found in offences(path.read_bytes())] == []


@pytest.mark.parametrize(
    "source",
    [
        *("import fcntl", "from mmap import mmap", "os.fork()", "signal.SIGHUP", "sys.platform", "x.st_ctime"),
        *("Path('/proc/meminfo')", "path.read_text()", "path.write_text(x)", "open(x, 'w')", "path.open('r')"),
    ],
)
def test_such_a_call_would_be_found(source):
    assert list(offences(source))
