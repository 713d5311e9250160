"""What a .python-version file asks for."""

import pytest

from helpers import write_files
from imgprobe.errors import BadInput
from imgtool.project import python_version


def allowed(folder, text):
    return python_version.allowed(write_files(folder, {".python-version": text}))


@pytest.mark.parametrize(
    "text",
    [
        "# For the cluster.\n\n3.12.4\n3.11",
        "\ufeff3.12 \r\n",
        "cpython-3.12.4-linux-x86_64-gnu",
        "cpython-3.12.4-macos-aarch64-none",
        "cpython@3.12",
        "python3.12",
        "cp312",
        ">=3.12,<3.13",
        "my-pyenv-venv\n3.12",
        "cpython@3.12.999",
        "3.12-dev",
        "/usr/bin/python3.12",
    ],
)
def test_each_spelling_of_one_version(tmp_path, text):
    assert allowed(tmp_path, text) == ("3.12",)


def test_a_range_gives_each_version_and_no_pin_gives_none(tmp_path):
    assert python_version.allowed(tmp_path) == ()
    assert allowed(tmp_path, "# Nothing.\nsystem\n") == ()
    assert allowed(tmp_path, ">=3.9,<3.13") == ("3.12", "3.11", "3.10")


@pytest.mark.parametrize("text", ["3.13t", "3.13+freethreaded", "pypy3.10", "3.9", ">=4", "../env"])
def test_a_python_that_no_image_can_have_is_refused(tmp_path, text):
    with pytest.raises(BadInput, match=r"\.python-version asks for"):
        allowed(tmp_path, text)
