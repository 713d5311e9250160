"""Lets a job go on when it has run out of memory, so that the report can say how much it needs.

A program that would catch the error gets it, since it may go on with a smaller batch, as it would on a real GPU.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from . import memory, native, places

_MARK = Path(os.environ["IMGTOOL_SIMULATION"], "overdrawn")
_CATCHES = re.compile(r"OutOfMemoryError|RuntimeError|Exception")
_OF_MEMORY = re.compile(r"(?i)out.?of.?memory|(\b|_)oom|reduce_batch")
# Only a command that ending.py watches can be ended after a step.
_IS_WATCHED = "IMGTOOL_SIMULATION_STEPS" in os.environ
_is_recorded = False


def _goes_on(handler: ast.ExceptHandler) -> bool:
    last = ast.unparse(handler.body[-1])
    if not last.startswith(("raise", "sys.exit(", "os._exit(", "exit(")):
        return True
    others = [each for each in handler.body if not isinstance(each, ast.For | ast.While | ast.FunctionDef)]
    return any(isinstance(node, ast.Continue | ast.Break | ast.Return) for each in others for node in ast.walk(each))


@functools.cache
def _tree_of(file: str) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError):
        return tree if (tree := ast.parse("".join(linecache.getlines(file)))).body else None
    return None


@functools.cache
def _catches(code: CodeType, number: int) -> bool:
    """A package's handler counts only if it speaks of memory. The others log an error, or pass it to another place."""
    if not (tree := _tree_of(code.co_filename)):
        return any(map(_CATCHES.fullmatch, code.co_names)) and not code.co_filename.startswith("<frozen")
    is_own = places.is_users(code.co_filename)
    for node in ast.walk(tree):
        if not isinstance(node, ast.Try | ast.With) or node.lineno < code.co_firstlineno:
            continue
        if not node.body[0].lineno <= number <= (node.body[-1].end_lineno or 0):
            continue
        if isinstance(node, ast.With):
            texts = [text for each in node.items if _CATCHES.search(text := ast.unparse(each.context_expr))]
        else:
            fitting = (each for each in node.handlers if not each.type or _CATCHES.search(ast.unparse(each.type)))
            texts = [ast.unparse(each) for each in fitting if _goes_on(each)]
        if any(is_own or _OF_MEMORY.search(text) for text in texts):
            return True
    return False


def is_allowed() -> bool:
    return _IS_WATCHED and not any(_catches(*place) for place in places.current_stack())


def retry(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    global _is_recorded
    native.allow_overdraft(True)
    try:
        result = function(*args, **kwargs)
    finally:
        native.allow_overdraft(False)
    if not _is_recorded:
        _is_recorded = True
        native.record("ran-out", places.current_line())
        _MARK.touch()
    return result


def has_happened() -> bool:
    """Say whether any rank has run out."""
    return _IS_WATCHED and _MARK.exists()


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except torch.OutOfMemoryError:
        if not is_allowed():
            raise
    return retry(function, args, kwargs)


def _cover(owner: Any, name: str) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def allocate(*args: Any, **kwargs: Any) -> Any:
        result = call(real, args, kwargs)
        memory.note_peak()
        return result

    setattr(owner, name, allocate)


def install() -> None:
    """FSDP and compiled code allocate with these, out of the dispatcher's sight."""
    _cover(torch._C._dynamo.guards, "_empty_strided_cuda")
    _cover(torch.UntypedStorage, "resize_")
