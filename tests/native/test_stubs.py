"""nspeed/_native.pyi states what the compiled module has."""

import ast
import enum
import re
from pathlib import Path

import nspeed
from nspeed import _native

STUBS = ast.parse(Path(nspeed.__file__).with_name("_native.pyi").read_text(encoding="utf-8"))


def call_form(function):
    """How many arguments go by position alone, the names of the others, and how many have a default."""
    unnamed, named = (
        [one.arg for one in part if one.arg != "self"] for part in (function.args.posonlyargs, function.args.args)
    )
    return len(unnamed), named, len(function.args.defaults)


def stated(body, prefix=""):
    found = {}
    for item in body:
        if isinstance(item, ast.ClassDef):
            found |= {item.name: "class"} | stated(item.body, f"{item.name}.")
        elif isinstance(item, ast.FunctionDef) and "property" in map(ast.unparse, item.decorator_list):
            found[prefix + item.name] = "property"
        elif isinstance(item, ast.FunctionDef):
            found.setdefault(prefix + item.name, []).append(call_form(item))
        elif isinstance(item, ast.Assign):
            found[prefix + item.targets[0].id] = item.value.value
        elif isinstance(item, ast.AnnAssign):
            found[item.target.id] = item.annotation.id
    return found


def compiled(owner, prefix=""):
    if isinstance(owner, enum.EnumType):
        return {prefix + member.name: member.value for member in owner}
    found = {}
    for name, value in vars(owner).items():
        if name.startswith("_") and name != "__init__":
            continue
        if isinstance(value, type):
            found |= {name: "class"} | compiled(value, f"{name}.")
        elif signatures := getattr(value, "__nb_signature__", None):
            # A backslash and a number stand for a default, and an array's type is not Python.
            texts = (re.sub(r"\\=?\d+|[\w.]*ndarray\[.*?\]", "0", text) for text, *_ in signatures)
            found[prefix + name] = [call_form(ast.parse(f"{text}: ...").body[0]) for text in texts]
        else:
            found[prefix + name] = type(value).__name__
    return found


def test_the_stubs_have_the_modules_names_and_arguments():
    assert stated(STUBS.body) == compiled(_native)
