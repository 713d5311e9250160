"""Starts an image as its own user. The probes run as another user, so they would not notice that it cannot."""

from imgprobe.findings import Finding
from imgtool.engine.daemon import ContainerRefused, Daemon, Image


def start_as_own_user(daemon: Daemon, image: Image, python: str) -> Finding:
    said: list[str] = []
    try:
        environment = {"NVIDIA_VISIBLE_DEVICES": "void"}
        status, _ = daemon.run(image, [python, "-c", "pass"], said.append, environment=environment)
        problem = f"Python ended with status {status}. {' '.join(said[-1:])}" if status else None
    except ContainerRefused as error:
        problem = error.explanation
    if problem:
        message = f"The image does not start as its user {image.user}: {problem}"
        remedy = "Correct `user` in the config, and check that no setup script removes it or hides Python from it."
        return Finding("check.user", "fail", None, "ran-on-cpu", image.user, message, remedy)
    message = f"The image starts as {image.user}, and its Python runs."
    return Finding("check.user", "pass", None, "ran-on-cpu", image.user, message)
