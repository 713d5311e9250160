"""Decides whether a made-up value or a call that is not simulated could have caused an exception.

Each of those is a doubt, which is kept with the stack at which it arose. A doubt explains an exception if it arose in
the statement that failed or in a condition that led there, or if such a condition tests a number of the doubt's kind.
"""

from __future__ import annotations

import ast
import atexit
import contextlib
import ctypes
import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from . import native, places

# No number that a program reads makes a module, a name or a file go missing, or changes the type of anything.
_NOT_FROM_VALUES = (ImportError, AttributeError, NameError, SyntaxError, OSError, TypeError, NotImplementedError)
_OF_SIZES = re.compile(r"size|shape|\bind(ex|ices)|dimension|out of (range|bounds)|length|empty|split|elements", re.I)
_OF_FLOATS = re.compile(r"\bnan\b|\binf\b|infinity|non-?finite|math domain|not close|probabilit", re.I)
# A helper that checks a value and raises is seldom deeper than this.
_NEAREST_FRAMES = 3
_MOST_KEPT = 2000


class Doubt(NamedTuple):
    kind: str
    """One of call, float and integer."""
    name: str
    stack: tuple[places.Place, ...]


# The latest is last.
_doubts: dict[Doubt, None] = {}


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _keep(kind: bytes, name: bytes) -> None:
    doubt = Doubt(kind.decode(), name.decode(), places.current_stack())
    if doubt not in _doubts:
        native.record("doubt", doubt.kind, doubt.name, places.describe(doubt.stack))
    _doubts.pop(doubt, None)
    _doubts[doubt] = None
    if len(_doubts) > _MOST_KEPT:
        _doubts.pop(next(iter(_doubts)), None)


def install() -> None:
    native.set_doubt_watcher(_keep)
    atexit.register(native.set_doubt_watcher, None)


@dataclass
class _Statement:
    """A statement that was running when the exception was raised."""

    frame: FrameType
    lines: set[int]
    """Its own lines, and those of the conditions that led to it."""
    conditions: list[ast.AST]
    node: ast.AST | None


def behind(error: BaseException, frames: Sequence[tuple[FrameType, int]] = ()) -> Doubt | None:
    """Give the latest doubt that could have caused the error. `frames` stand in for a traceback that it lacks."""
    frames = [each for each in frames or traceback.walk_tb(error.__traceback__) if not places.is_hook(each[0])]
    if not _doubts or not frames:
        return None
    stack = places.places_of(frames)
    statements = [_statement_at(frame, number) for frame, number in frames[-_NEAREST_FRAMES:]]
    kinds = {"call"} if isinstance(error, _NOT_FROM_VALUES) else {"call", "float", "integer"}
    candidates = [doubt for doubt in reversed(list(_doubts)) if doubt.kind in kinds]
    near = next((doubt for doubt in candidates if _arose_in(doubt, stack, statements)), None)
    if near:
        return near
    involved = _numbers_involved(error, statements)
    return next((doubt for doubt in candidates if doubt.kind in involved), None)


def _arose_in(doubt: Doubt, stack: Sequence[places.Place], statements: Sequence[_Statement]) -> bool:
    """Whether the two stacks part within one of these statements, which are the innermost of `stack`."""
    start = next((index for index, (code, _) in enumerate(doubt.stack) if code is stack[0][0]), len(doubt.stack))
    shared = []
    for theirs, ours in zip(doubt.stack[start:], stack, strict=False):
        if theirs[0] is not ours[0]:
            break
        shared.append(theirs[1])
        if theirs[1] != ours[1]:
            break
    below = len(stack) - len(shared)
    return bool(shared) and below < len(statements) and shared[-1] in statements[-1 - below].lines


def _statement_at(frame: FrameType, number: int) -> _Statement:
    statement = _Statement(frame, {number}, [], None)
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return statement
    for node in ast.walk(tree):
        if not (isinstance(node, ast.stmt) and number in _lines_of(node)):
            continue
        if isinstance(node, ast.If | ast.While | ast.Assert):
            statement.conditions.append(node.test)
            statement.lines.update(_lines_of(node.test))
        if not hasattr(node, "body"):
            statement.node = node
            statement.lines.update(_lines_of(node))
    return statement


def _lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _numbers_involved(error: BaseException, statements: Sequence[_Statement]) -> set[str]:
    """Name the kinds of number on which the error may depend."""
    kinds = set()
    if _OF_FLOATS.search(str(error)):
        kinds.add("float")
    if isinstance(error, IndexError) or (not isinstance(error, KeyError) and _OF_SIZES.search(str(error))):
        kinds.add("integer")
    failed = statements[-1]
    if isinstance(failed.node, ast.Raise | ast.Assert) or isinstance(error, SystemExit):
        # A check was written on purpose. If it has no condition of its own, its caller decided.
        deciding = next((each for each in reversed(statements) if each.conditions), failed)
        for condition in deciding.conditions:
            kinds.update(*map(_kinds_of, _operands(condition, deciding.frame)))
    elif isinstance(error, ArithmeticError | LookupError) and failed.node:
        operands = set().union(*map(_kinds_of, _operands(failed.node, failed.frame)))
        is_by_name = isinstance(error, KeyError) and all(isinstance(key, str) for key in error.args)
        kinds.update(() if is_by_name else operands)
    elif failed.node is None and isinstance(error, AssertionError | ArithmeticError):
        # The source is not at hand, as with `python -c`.
        kinds.update(("float", "integer"))
    return kinds


def _operands(node: ast.AST, frame: FrameType) -> Iterator[object]:
    """Give the values of the variables and attributes that the code names, without running any of it."""
    for part in ast.walk(node):
        with contextlib.suppress(LookupError, TypeError):
            value = _value_of(part, frame)
            # A variable may hold the result of a comparison, while an attribute that is true or false is a setting.
            if isinstance(part, ast.Name) or not isinstance(value, bool):
                yield value


def _value_of(node: ast.AST, frame: FrameType) -> object:
    if isinstance(node, ast.Name):
        return (frame.f_locals if node.id in frame.f_locals else frame.f_globals)[node.id]
    if isinstance(node, ast.Attribute):
        return vars(_value_of(node.value, frame))[node.attr]
    raise LookupError


def _kinds_of(value: object, depth: int = 2) -> set[str]:
    if isinstance(value, bool):
        return {"float", "integer"}
    if isinstance(value, int | float):
        return {"integer"} if isinstance(value, int) else {"float", "integer"}
    if type(value).__module__.startswith(("torch", "numpy")) and hasattr(value, "dtype"):
        return {"float", "integer"}
    if depth and isinstance(value, dict | list | tuple | set):
        items = list(value.values() if isinstance(value, dict) else value)[-100:]
        return set().union(*(_kinds_of(item, depth - 1) for item in items))
    return set()
