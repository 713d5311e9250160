"""Reads the script of a RUN instruction: its commands, and what those install with apt, `uv sync` and pip."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from imgtool.migration.dockerfile import WITHHELD, Line

_RUNS_A_HEREDOC = re.compile(r"((/\S+/)?(ba)?sh( +-\w+| +pipefail)*)? *<<-?\S+ *((/\S+/)?(ba)?sh( +-\w+| +pipefail)*)?")
_SILENCES = re.compile(r"(\s*[12&]?>\s*(/dev/null|&[12]))+")

_TAKE_A_VALUE = re.compile(
    r"-[rcefiopPCt]|--(requirements?|constraints?|editable|extra|no-extra|group|no-group|only-group|package|python"
    r"|no-install-package|link-mode|cache-dir|(extra-)?index(-url)?|default-index|find-links|config-settings?|target"
    r"|trusted-host|index-strategy|torch-backend|project|directory|timeout|retries|no-binary|only-binary|prefix)"
)
_HOUSEKEEPING = re.compile(
    r"(apt|apt-get) (-\S+ )*(update|clean|autoclean|autoremove).*|rm (-\w+ )+(/(var/(lib/apt|cache|tmp)|tmp/\*"
    r"|root/\.cache)\S* ?)+|set [-+].*|true|(uv cache|pip3? cache) .*|uv (venv|lock --check|python (install|pin)).*"
    r"|python[\d.]* -m (venv|ensurepip).*|(\.|source) \S+/bin/activate|ln -\w+ \S*/python[\d.]* \S*/python3?"
    r"|update-alternatives .*python.*|(python[\d.]* -m )?pip3? config unset .*|(\S*/)?(conda|mamba) clean.*"
)
_INSTALLS_UV = re.compile(r"astral\.sh/uv|uv-installer|get-pip\.py|(?i:mini(conda|forge)[\w.${}-]*\.sh)")
_PIP = re.compile(r"\bpip[\d.]* (-\S+ )?install\b")
INSTALLERS = frozenset({"pip", "uv", "setuptools", "wheel"})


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
    pending = list(_sequence(root))
    while pending:
        node, redirection = pending.pop(0)
        # Which packages a condition installs must be known, and any other condition can stay in its step.
        may_install = node.type == "if_statement" and not redirection and _PIP.search(script)
        if may_install and (branch := _branch_taken(node, line)) is not None:
            pending[:0] = [each for statement in branch for each in _sequence(statement)]
            continue
        command = _command(node, line)
        if redirection and not _SILENCES.fullmatch(redirection):
            command = ShellCommand(command.text + redirection, inner=command.inner or (command,))
        found.append(command)
        if not command.words:
            known = {**line.variables, **command.assigned}
            changed = {name for each in command.inner if not each.words for name in each.assigned}
            line = replace(line, variables={k: v for k, v in known.items() if v is not None and k not in changed})
    return found


def _branch_taken(node: Node, line: Line) -> list[Node] | None:
    """Return the statements that an `if` runs, or None unless it only compares the Dockerfile's variables."""
    clauses = [each for each in node.named_children if each.type in ("elif_clause", "else_clause")]
    for clause in (node, *clauses):
        statements = [each for each in clause.named_children if each not in clauses]
        holds = True if clause.type == "else_clause" else _holds(_text(statements.pop(0)), line)
        if holds is not False:
            return statements if holds else None
    return []


def _holds(test: str, line: Line) -> bool | None:
    # A package for one CPU only is taken as for x86, which is the default platform.
    line = replace(line, variables={"TARGETARCH": "amd64", **line.variables})
    words = [_value(each, line) for each in re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", test)]
    if any(word is None or re.search(f"[*?{WITHHELD}]", word) for word in words):
        return None
    match words:
        case ["[" | "[[", "-n" | "-z" as kind, value, "]" | "]]"]:
            return bool(value) == (kind == "-n")
        case ["[" | "[[", left, "=" | "==" | "!=" as kind, right, "]" | "]]"]:
            return (left == right) == (kind != "!=")
    return None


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


@dataclass
class Arguments:
    options: dict[str, list[str]] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    complete: bool = True
    """This is false if some word has a value that only running the script gives."""

    def of(self, *options: str) -> list[str]:
        return [value for option in options for value in self.options.get(option, ())]


def _arguments(words: Sequence[str | None]) -> Arguments:
    found, pending = Arguments(complete=None not in words), iter(words)
    for word in filter(None, pending):
        if word.startswith("-"):
            option, has_value, value = word.partition("=")
            if not has_value and _TAKE_A_VALUE.fullmatch(option):
                value = next(pending, None) or ""
            found.options.setdefault(option, []).extend([value] if value else [])
        else:
            found.names.append(word)
    return found


def _after(command: ShellCommand, pattern: str) -> Arguments | None:
    """Return the arguments of the command if its first words match."""
    for count in range(2, 6):
        if re.fullmatch(rf"(\S*/)?({pattern})", " ".join(word or "?" for word in command.words[:count])):
            return _arguments(command.words[count:])
    return None


def apt(command: ShellCommand) -> Arguments | None:
    if command.words[:1] not in (("apt",), ("apt-get",)) or "install" not in command.words:
        return None
    found = _arguments([word for word in command.words[1:] if word not in ("install", "-f")])
    return None if {"--only-upgrade", "--reinstall", "-t"} & found.options.keys() else found


def uv_sync(command: ShellCommand) -> Arguments | None:
    return _after(command, "uv sync")


def uv_run(command: ShellCommand) -> Arguments | None:
    """Return the flags of a `uv run`, which first installs what `uv sync` would with them."""
    if command.words[:2] != ("uv", "run") or "--no-sync" in command.words:
        return None
    words = command.words[2:]
    end = next((count for count in range(1, len(words) + 1) if _arguments(words[:count]).names), len(words))
    return _arguments(words[:end])


def pip(command: ShellCommand) -> Arguments | None:
    return _after(command, r"(python[\d.]* -m )?(uv )?pip[\d.]* (-\S+ )?(install|sync)")


def pip_uninstall(command: ShellCommand) -> Arguments | None:
    return _after(command, r"(python[\d.]* -m )?(uv )?pip[\d.]* uninstall")


def configured_index(command: ShellCommand) -> str | None:
    found = _after(command, r"(python[\d.]* -m )?pip[\d.]* config set")
    return found.names[1] if found and len(found.names) == 2 and found.names[0].endswith("index-url") else None


def installs_packages(command: ShellCommand) -> bool:
    if arguments := pip(command):
        names = {re.split(r"[^\w.-]", name)[0] for name in arguments.names}
        return bool(names - INSTALLERS or arguments.of("-r", "--requirement", "-e", "--editable"))
    return bool(uv_sync(command) or uv_run(command)) or any(map(installs_packages, command.inner))


def is_not_needed(command: ShellCommand) -> bool:
    """Return whether it only cleans up, or provides uv, Python or a venv, as imgtool does itself."""
    if pip(command):
        return None not in command.words and not installs_packages(command)
    text = " ".join(word or "?" for word in command.words)
    if re.search(r"\bpip[\d.]* config set ", text):
        # An index that an ARG gives is a mirror of whoever builds, and imgtool takes this machine's.
        return "$" in command.text or not configured_index(command)
    return bool(_HOUSEKEEPING.fullmatch(text) or _INSTALLS_UV.search(command.text.partition("\n")[0]))


def venv_of(sync: Arguments, default_groups: Sequence[str]) -> dict[str, Any]:
    """Return the [venvs.NAME] table that installs what this `uv sync` does."""
    table: dict[str, Any] = {key: True for key in ("all-packages", "all-extras") if f"--{key}" in sync.options}
    if packages := sync.of("--package"):
        table["package"] = packages[0]
    left_out = [*sync.of("--no-group"), *(["dev"] if "--no-dev" in sync.options else [])]
    lists = {"extras": sync.of("--extra"), "exclude-extras": sync.of("--no-extra")}
    if "--all-groups" in sync.options:
        table["all-groups"] = True
        lists["exclude-groups"] = left_out
    else:
        defaults = [] if "--no-default-groups" in sync.options else default_groups
        groups = [each for each in dict.fromkeys([*defaults, *sync.of("--group")]) if each not in left_out]
        if groups != list(default_groups):
            table["groups"] = groups
    lists["exclude-packages"] = sync.of("--no-install-package")
    return table | {key: names for key, names in lists.items() if names}
