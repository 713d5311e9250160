"""Run inside the megatron image: binds each of the probes' calls into torch, TE and Megatron to the real signature."""

import ast
import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import torch  # noqa: F401
import transformer_engine.pytorch  # noqa: F401

import imgprobe.probes

LIBRARIES = ("torch", "transformer_engine", "megatron")
FILES = (
    "common/process_group",
    "node",
    "common/comparison",
    "te/calls",
    "megatron/training_loop",
    "megatron/model_setup",
)


def imported(tree):
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            if modules[0].startswith(LIBRARIES):
                exec(ast.unparse(node), names)
    return {name: value for name, value in names.items() if name != "__builtins__"}


def target(node, names):
    """The function that is called, also where it is found by `need(module, name)`."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "need":
        if all(isinstance(each, ast.Constant) for each in node.args):
            return getattr(importlib.import_module(node.args[0].value), node.args[1].value)
    elif re.fullmatch(r"[\w.]+", ast.unparse(node)):
        first, *rest = ast.unparse(node).split(".")
        return functools.reduce(getattr, rest, names[first]) if first in names else None
    return None


def check(source):
    tree, right, wrong = ast.parse(source), [], []
    names = imported(tree)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        keywords = {each.arg: None for each in call.keywords if each.arg}
        try:
            if function := target(call.func, names):
                try:
                    signature = inspect.signature(function)
                except ValueError:
                    # Compiled code has none, but pybind11 lists the names in its text.
                    if "transformer_engine" in (function.__module__ or ""):
                        assert all(f"{name}:" in function.__doc__ for name in keywords), "an unknown keyword"
                else:
                    spread = len(keywords) < len(call.keywords) or any(isinstance(x, ast.Starred) for x in call.args)
                    (signature.bind_partial if spread else signature.bind)(*call.args, **keywords)
                right.append(ast.unparse(call.func))
        except (AssertionError, AttributeError, TypeError) as error:
            wrong.append(f"{ast.unparse(call)}: {error}")
    return right, wrong


results = [check(Path(imgprobe.probes.__path__[0], f"{name}.py").read_text()) for name in FILES]
control = check("import torch; torch.cuda.set_device(index=0); torch.cuda.no_such_function()")
report = {
    "right": [name for right, _ in results for name in right],
    "wrong": [name for _, wrong in results for name in wrong],
    "a wrong call is noticed": len(control[1]) == 2,
}
print(json.dumps(report))
