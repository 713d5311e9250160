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

from imgprobe.errors import BadInput
from imgtool import process
from imgtool.config.pyproject import Pyproject
from imgtool.plan.inputs import Revision

# The other options write files, or name code of the project's.
_OPTIONS = ("version_scheme", "local_scheme", "tag_regex", "fallback_version", "normalize", "parentdir_prefix_version")
_PLUGINS = re.compile(r"(?i)setuptools[-_.]scm|hatch[-_.]vcs|flit[-_.]scm|use_scm_version")

_COMMIT = re.compile(r"[0-9a-f]{40,64}")
_FOR_CHECKOUT = ("git", "-c", "core.autocrlf=false", "-c", "core.hooksPath=/dev/null")
# Inside a git hook, the first three would point a checkout at the user's own repository.
_ENVIRONMENT = {"GIT_DIR": None, "GIT_WORK_TREE": None, "GIT_INDEX_FILE": None, "GIT_TERMINAL_PROMPT": "0"}
# A wheel cannot hold a file from before 1980.
_YEAR_2000 = 946_684_800


def revision(folder: Path) -> Revision | None:
    """Return the commit that the folder is at, or None if git does not track it."""
    if not _answer(folder, "ls-tree", "--name-only", "HEAD"):
        return None
    changed = _answer(folder, "status", "--porcelain", "--untracked-files=no", "--", ".")
    return Revision(_answer(folder, "rev-parse", "HEAD").strip(), dirty=bool(changed))


def _answer(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    return process.answer(*command, env=_ENVIRONMENT, errors="surrogateescape")


def version(package: Pyproject, name: str) -> str | None:
    """Return the version that setuptools-scm or hatch-vcs gives the package, or None if it takes none from git."""
    if not _PLUGINS.search(f"{package.table('build-system').get('requires')} {package.setup_files.get('setup.py')}"):
        return None

    # It takes a while to import, and few projects need it.
    import setuptools_scm

    settings = _settings(package.table("tool"))
    options = {key: settings[key] for key in _OPTIONS if key in settings}
    describe = settings.get("scm", {}).get("git", {}).get("describe_command") or settings.get("git_describe_command")
    if describe and (describe.split() if isinstance(describe, str) else describe)[:2] == ["git", "describe"]:
        options["git_describe_command"] = describe
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found: str = setuptools_scm.get_version(
                root=package.folder / settings.get("root", "."),
                fallback_root=package.folder,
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
    return set(_answer(folder, "ls-files", "-z").split("\0")) - {""}


def tracked_at(folder: Path, commit: str) -> set[str]:
    """There are none if the checkout lacks that commit. Its name comes from an image's label, which may be anything."""
    listed = _answer(folder, "ls-tree", "-r", "-z", "--name-only", commit) if _COMMIT.fullmatch(commit) else ""
    return set(listed.split("\0")) - {""}


def has_changed(path: Path, commit: str) -> bool:
    return bool(_COMMIT.fullmatch(commit) and _answer(path.parent, "diff", "--name-only", commit, "--", path.name))


def archive(url: str, commit: str) -> bytes:
    """Check the commit out, as uv does. `git archive` would obey export-ignore, and lose submodules."""
    repository = unquote(urlsplit(url).path)
    with tempfile.TemporaryDirectory(prefix="imgtool-") as folder:
        for arguments in (
            ["clone", "--quiet", "--shared", "--no-checkout", "--", repository, folder],
            ["-C", folder, "checkout", "--quiet", "--detach", commit],
            ["-C", folder, "submodule", "update", "--quiet", "--init", "--recursive"],
        ):
            done = process.run(
                *_FOR_CHECKOUT, *arguments, env=_ENVIRONMENT, remedy=f"Install git, since the lock names {url}."
            )
            if done.returncode:
                raise BadInput(
                    f"git cannot read {commit} from {repository}: {done.stderr.strip()}",
                    "Fetch that commit into the repository, or run `uv lock`.",
                )
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            tar.add(folder, "source", filter=_reproducible)
    return packed.getvalue()


def _reproducible(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if os.path.basename(member.name) == ".git":
        return None
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.mtime, member.uid, member.gid, member.uname, member.gname = _YEAR_2000, 0, 0, "", ""
    return member
