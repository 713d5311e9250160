"""Asks git about a repository on this machine, since a build has no .git folder: files, commits and versions."""

import io
import os
import re
import subprocess
import tarfile
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from imgprobe.errors import BadInput, MachineLacks
from imgtool.config import config_file
from imgtool.plan.inputs import Revision

# The other options write files, or name code of the project's.
_OPTIONS = ("version_scheme", "local_scheme", "tag_regex", "fallback_version", "normalize", "parentdir_prefix_version")
_PLUGINS = re.compile(r"(?i)setuptools[-_.]scm|hatch[-_.]vcs|flit[-_.]scm|use_scm_version")

# A wheel cannot hold a file from before 1980.
_YEAR_2000 = 946_684_800


def revision(folder: Path) -> Revision | None:
    """Return the commit that the folder is at, or None if git does not track it."""
    if not _answer(folder, "ls-tree", "--name-only", "HEAD"):
        return None
    changed = _answer(folder, "status", "--porcelain", "--untracked-files=no", "--", ".")
    return Revision(_answer(folder, "rev-parse", "HEAD"), dirty=bool(changed))


def _answer(folder: Path, *arguments: str) -> str:
    """Return git's answer, which is empty if it has none or is not installed."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        return ""
    return "" if done.returncode else done.stdout.strip()


def version(folder: Path, name: str) -> str | None:
    """Return the version that setuptools-scm or hatch-vcs gives the package, or None if it takes none from git."""
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    setup = (folder / "setup.py").read_text(errors="replace") if (folder / "setup.py").is_file() else ""
    if not _PLUGINS.search(f"{pyproject.get('build-system', {}).get('requires')} {setup}"):
        return None

    # It takes a while to import, and few projects need it.
    import setuptools_scm

    settings = _settings(pyproject.get("tool", {}))
    options = {key: settings[key] for key in _OPTIONS if key in settings}
    describe = settings.get("scm", {}).get("git", {}).get("describe_command") or settings.get("git_describe_command")
    if describe and (describe.split() if isinstance(describe, str) else describe)[:2] == ["git", "describe"]:
        options["git_describe_command"] = describe
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found: str = setuptools_scm.get_version(
                root=folder / settings.get("root", "."),
                fallback_root=folder,
                search_parent_directories=bool(settings.get("search_parent_directories")),
                dist_name=name,
                **options,
            )
    except LookupError:
        # The package may have a way of its own to do without git. If it has none, its build says so.
        return None
    except (ValueError, TypeError, ImportError, AssertionError, subprocess.SubprocessError) as error:
        raise BadInput(
            f"The version of {name} cannot be worked out from git: {error}.",
            f"Set SETUPTOOLS_SCM_PRETEND_VERSION under [packages.{name}.env] in the config.",
        ) from error
    return found


def _settings(tools: Mapping[str, Any]) -> Mapping[str, Any]:
    hatch = tools.get("hatch", {}).get("version", {})
    if hatch.get("source") != "vcs":
        return dict(tools.get("setuptools_scm", {}))
    renamed = {"tag_regex": hatch.get("tag-pattern"), "fallback_version": hatch.get("fallback-version")}
    return {**hatch.get("raw-options", {}), **{key: value for key, value in renamed.items() if value}}


def tracked(folder: Path) -> set[str]:
    """Return the paths, from the folder, that git tracks there. There are none if git cannot say."""
    try:
        return set(os.fsdecode(_git("-C", str(folder), "ls-files", "-z")).split("\0")) - {""}
    except (OSError, subprocess.CalledProcessError):
        return set()


def archive(url: str, commit: str) -> bytes:
    """Check the commit out, as uv does. `git archive` would obey export-ignore, and lose submodules."""
    repository = unquote(urlsplit(url).path)
    with tempfile.TemporaryDirectory(prefix="imgtool-") as folder:
        try:
            _git("clone", "--quiet", "--shared", "--no-checkout", "--", repository, folder)
            _git("-C", folder, "checkout", "--quiet", "--detach", commit)
            _git("-C", folder, "submodule", "update", "--quiet", "--init", "--recursive")
        except FileNotFoundError:
            raise MachineLacks(
                f"The lock names the repository {url}, and git is not on PATH.", "Install git."
            ) from None
        except subprocess.CalledProcessError as error:
            raise BadInput(
                f"git cannot read {commit} from {repository}: {error.stderr.decode(errors='replace').strip()}",
                "Fetch that commit into the repository, or run `uv lock`.",
            ) from None
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            tar.add(folder, "source", filter=_reproducible)
    return packed.getvalue()


def _git(*arguments: str) -> bytes:
    # Inside a git hook, these would point the checkout at the user's own repository.
    of_hook = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in of_hook}
    environment["GIT_TERMINAL_PROMPT"] = "0"
    command = ["git", "-c", "core.autocrlf=false", "-c", "core.hooksPath=/dev/null", *arguments]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


def _reproducible(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if os.path.basename(member.name) == ".git":
        return None
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.mtime, member.uid, member.gid, member.uname, member.gname = _YEAR_2000, 0, 0, "", ""
    return member
