import os

import pytest

from small_image import Image


@pytest.fixture
def image(tmp_path):
    umask = os.umask(0o022)
    yield Image(tmp_path / "image")
    os.umask(umask)
