"""Finds settings in the config that would not do what their author meant."""

from collections.abc import Iterator, Mapping

from packaging.utils import canonicalize_name

from imgprobe import masking
from imgprobe.findings import Finding
from imgprobe.suggestions import did_you_mean
from imgtool.config.field_types import VARIABLE_USE
from imgtool.config.schema import Config
from imgtool.plan.inputs import Resolved

_SYSTEM_PROGRAMS = {"/bin", "/usr/bin"}
# The shell or the dynamic loader expands these later.
_EXPANDED_LATER = ("PS1", "PROMPT_COMMAND")
_LOADER_TOKENS = ("ORIGIN", "LIB", "PLATFORM")


def judge(config: Config, resolved: Resolved) -> Iterator[Finding]:
    yield from _variables("env", config.env)
    yield from _variables("build-env", config.build_env)
    for name, package in config.packages.items():
        yield from _variables(f"packages.{name}.env", package.env)
    yield from _packages(config, resolved)


def _variables(table: str, env: Mapping[str, str]) -> Iterator[Finding]:
    for name, value in env.items():
        used = [each for each in VARIABLE_USE.findall(value) if each not in _LOADER_TOKENS]
        subject, prepend = f"{table}.{name}", f"Move {name} to [env-prepend], and list only the new folders."
        if name == "PATH" and not _SYSTEM_PROGRAMS & set(value.split(":")):
            message = f"[{table}] replaces the whole PATH with text that lacks /usr/bin, so no program would be found."
            yield Finding("check.env", "fail", None, "read", subject, message, prepend)
        elif not used and masking.is_secret(name, value):
            message = f"{name} in [{table}] seems to be a secret, and whoever has the config or the image can read it."
            remedy = "Pass it when the container starts, or to the build with `secrets`."
            yield Finding("check.env", "warn", None, "read", subject, message, remedy)
        elif used and name not in _EXPANDED_LATER:
            message = f"{name} in [{table}] contains ${used[0]}, which stays as text and is not expanded."
            remedy = prepend if name in used else f"Write out the value of {used[0]}."
            yield Finding("check.env", "warn", None, "read", subject, message, remedy)


def _packages(config: Config, resolved: Resolved) -> Iterator[Finding]:
    installed = [package for venv in resolved.venvs for package in venv.packages]
    for written, settings in config.packages.items():
        name, subject = canonicalize_name(written), f"packages.{written}"
        same = [package for package in installed if package.name == name]
        if not same:
            suggestion = did_you_mean(name, sorted({package.name for package in installed}))
            # Another cell of the matrix may have the package.
            if suggestion or config.matrix is None:
                message = f"[{subject}] has no effect, because no venv has a package of that name."
                remedy = f"{suggestion}Correct the name, or remove the table."
                yield Finding("check.packages", "warn", None, "read", subject, message, remedy)
        elif settings.patches and any(package.wheels for package in same):
            message = f"{name} is installed from a wheel, so its patches would not be applied."
            remedy = "Give it a git or sdist source in [tool.uv.sources], and run `uv lock`."
            yield Finding("check.packages", "fail", None, "read", subject, message, remedy)
        elif settings.patches and any(package.editable for package in same):
            message = f"{name} is editable, so it would be imported from the project's files without its patches."
            remedy = "Set editable = false for it in [tool.uv.sources] and run `uv lock`, or edit its files."
            yield Finding("check.packages", "fail", None, "read", subject, message, remedy)
