"""Splits the script of a RUN instruction into commands."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from imgtool.migration.dockerfile import Line

_RUNS_A_HEREDOC = re.compile(r"((/\S+/)?(ba)?sh( +-\w+| +pipefail)*)? *<<-?\S+ *((/\S+/)?(ba)?sh( +-\w+| +pipefail)*)?")
_SILENCES = re.compile(r"(\s*[12&]?>\s*(/dev/null|&[12]))+")


@dataclass(frozen=True)
class ShellCommand:
    text: str
    words: tuple[str | None, ...] = ()
    """A word is None if only running the script gives its value. A pipeline, a loop or a condition has no words."""
    assigned: dict[str, str | None] = field(default_factory=dict)
    inner: tuple["ShellCommand", ...] = ()
    """These are the commands within a pipeline, a loop or a condition."""


def commands(line: Line) -> list[ShellCommand]:
    instruction = line.instruction
    script = shlex.join(instruction.args) if instruction.json else " ".join(instruction.args)
    if len(instruction.heredocs) == 1 and _RUNS_A_HEREDOC.fullmatch(script.strip()):
        script = instruction.heredocs[0].content
    elif instruction.heredocs:
        script += "".join(f"\n{each.content}{each.name}" for each in instruction.heredocs)
    # The grammar reads a continuation before an empty line as if the command went on.
    script = re.sub(r"\\\n(?=[ \t]*\n)", "\n", script)
    root = Parser(Language(tree_sitter_bash.language())).parse(script.encode()).root_node
    if root.has_error:
        return [ShellCommand(script.strip())]
    found = []
    for node, redirection in _sequence(root):
        command = _command(node, line)
        if redirection and not _SILENCES.fullmatch(redirection):
            command = ShellCommand(command.text + redirection, inner=command.inner or (command,))
        found.append(command)
        if not command.words:
            known = {**line.variables, **command.assigned}
            changed = {name for each in command.inner if not each.words for name in each.assigned}
            line = replace(line, variables={k: v for k, v in known.items() if v is not None and k not in changed})
    return found


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def _sequence(node: Node) -> Iterator[tuple[Node, str]]:
    """Yield the statements that run one after another, each with its redirection. `||` keeps its sides together."""
    body = node.child_by_field_name("body")
    if node.type == "program" or (node.type == "list" and any(each.type == "&&" for each in node.children)):
        for child in node.named_children:
            yield from _sequence(child)
    elif node.type == "redirected_statement" and body and body.start_byte == node.start_byte:
        # The grammar gives a whole list the redirection of its last command.
        *earlier, (last, redirection) = _sequence(body)
        yield from earlier
        yield last, redirection + _text(node)[len(_text(body)) :]
    elif node.type != "comment":
        yield node, ""


def _command(node: Node, line: Line) -> ShellCommand:
    text = _text(node)
    is_export = node.type == "declaration_command" and text.startswith("export")
    if node.type not in ("command", "variable_assignment", "variable_assignments") and not is_export:
        return ShellCommand(text, inner=tuple(_command(each, line) for each in _commands_within(node)))
    parts = [node] if node.type == "variable_assignment" else node.named_children
    assigned, words = {}, list[str | None]()
    for part in parts:
        if part.type == "variable_assignment":
            name, _, value = _text(part).partition("=")
            assigned[name] = _value(value, line)
        elif not is_export:
            word = _value(_text(part), line)
            # The shell splits the value of a variable that is not quoted.
            words += word.split() if word is not None and part.type.endswith("expansion") else [word]
    return ShellCommand(text, tuple(words[1:] if words[:1] == ["sudo"] else words), assigned)


def _commands_within(node: Node) -> Iterator[Node]:
    for child in node.named_children:
        if child.type in ("command", "variable_assignment", "declaration_command"):
            yield child
        else:
            yield from _commands_within(child)


def _value(word: str, line: Line) -> str | None:
    return None if "$(" in word or "`" in word else replace(line, escape="\\").expand(word)
