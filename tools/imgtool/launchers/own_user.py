"""Starts an image as its own user. The probes run as another user, so they would not notice that it cannot."""

import docker
import docker.errors

from imgprobe.findings import Finding
from imgtool.engine import containers
from imgtool.engine.client import Image


def start_as_own_user(api: docker.APIClient, image: Image, python: str) -> Finding:
    said: list[str] = []
    try:
        environment = {"NVIDIA_VISIBLE_DEVICES": "void"}
        with containers.temporary(api, image.id, [python, "-c", "pass"], environment=environment) as container:
            status, _ = containers.run(api, container, said.append)
        problem = f"Python ended with status {status}. {' '.join(said[-1:])}" if status else None
    except docker.errors.APIError as error:
        problem = str(error.explanation)
    if problem:
        message = f"The image does not start as its user {image.user}: {problem}"
        remedy = "Correct `user` in the config, and check that no setup script removes it or hides Python from it."
        return Finding("check.user", "fail", None, "ran-on-cpu", image.user, message, remedy)
    message = f"The image starts as {image.user}, and its Python runs."
    return Finding("check.user", "pass", None, "ran-on-cpu", image.user, message)
