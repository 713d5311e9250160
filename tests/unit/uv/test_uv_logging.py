"""The uv commands that --verbose shows."""

import logging

import pytest

from imgtool import uv


def test_a_uv_command_is_logged_without_its_secrets(tmp_path, caplog):
    arguments = ["no-such-command", "--index=https://team:hunter22@mirror.example/simple", "it's a secret"]
    with caplog.at_level(logging.INFO, logger="imgtool.commands"), pytest.raises(uv.UvFailed):
        uv.run(tmp_path, *arguments, env={"INDEX_TOKEN": "it's a secret"})
    (message,) = caplog.messages
    assert message.startswith(f"cd {tmp_path} && ")
    assert message.endswith(" no-such-command '--index=https://****@mirror.example/simple' '****'")
