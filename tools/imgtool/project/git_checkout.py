"""Reads a repository on this machine: the files that it tracks, or a commit that the builder cannot reach."""

import io
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from imgprobe.errors import BadInput, MachineLacks

# A wheel cannot hold a file from before 1980.
_YEAR_2000 = 946_684_800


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
