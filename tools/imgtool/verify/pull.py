"""Fetches an image that is named exactly. A digest cannot be mistyped into another image, as a tag can."""

import shutil
import subprocess
from collections.abc import Callable

import docker

from imgprobe import child, identity
from imgprobe.errors import BadInput, MachineLacks
from imgtool.engine import client
from imgtool.engine.client import Image
from imgtool.verify.launch.reference import registry_of


def find_or_pull(api: docker.APIClient, name: str, note: Callable[[str], None]) -> Image:
    try:
        return client.find_image(api, name)
    except BadInput:
        if not (identity.digest_in(name) and registry_of(name)):
            raise
    # The command knows the user's logins and credential helpers, and the engine does not.
    if not shutil.which("docker"):
        raise MachineLacks(f"The engine has no {name}, and there is no `docker` command to pull it.", "Install it.")
    note(f"Pulling {name}.")
    done = subprocess.run(
        ["docker", "pull", "--quiet", "--", name], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise MachineLacks(
            f"{name} could not be pulled: {child.telling_line(done.stderr)}",
            "Check the digest, that the registry can be reached, and `docker login`.",
        )
    return client.find_image(api, name)
