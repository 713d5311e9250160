"""Which branch is being built, for choosing a cache."""

import os
import subprocess
from pathlib import Path

# CI checks out a commit, so git itself does not know. A pull request's own branch comes before the merge's.
_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")


def main() -> str:
    return os.environ.get("IMGTOOL_MAIN_BRANCH") or os.environ.get("CI_DEFAULT_BRANCH") or "main"


def current(folder: Path) -> str:
    if named := next(filter(None, map(os.environ.get, _VARIABLES)), None):
        return named
    try:
        done = subprocess.run(["git", "branch", "--show-current"], cwd=folder, capture_output=True, errors="replace")
    except OSError:
        return main()
    return done.stdout.strip() or main()
