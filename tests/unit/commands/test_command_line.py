"""What every command shares: help, --verbose, and telling a flag from its environment variable."""

import logging
import sys

from helpers import CHECKOUT, imgtool, run
from imgtool import commands, console
from imgtool.engine import client


def test_help_shows_each_summary_whole_and_every_command_has_verbose():
    listed = "".join(imgtool("--help", check=True).stdout.split())
    for command in map(commands.load, commands.SUMMARIES):
        assert "".join(command.help.split()) in listed
        assert ["--verbose"] in [parameter.opts for parameter in command.params]


def test_each_command_is_a_file_that_help_does_not_import():
    files = {path.stem for path in (CHECKOUT / "tools/imgtool/commands").glob("*.py")}
    assert files - {"__init__", "flags"} == set(commands.SUMMARIES)
    code = "import atexit, sys, imgtool.__main__ as it; atexit.register(lambda: print(*sys.modules)); it.main()"
    imported = run(sys.executable, "-c", code, "--help").stdout.splitlines()[-1].split()
    assert {name for name in imported if name.startswith("imgtool.")} == {"imgtool.__main__", "imgtool.commands"}


def test_verbose_shows_a_docker_command_without_its_secrets(monkeypatch, tmp_path, capsys):
    (tmp_path / "docker").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "made-up-value")
    with console.commands_shown():
        client.run("pull", "made-up-value", "https://me:word@r.example")
    logging.getLogger("imgtool.commands").info("This comes after the command has ended.")
    assert capsys.readouterr().err == "+ docker pull '****' 'https://****@r.example'\n"


def test_a_matrix_overrides_an_environment_variable_and_refuses_the_flag(tmp_path):
    (tmp_path / "imgtool.toml").write_text('[matrix]\narch = ["9.0", "10.0"]\n')
    command, env = ["matrix", "-C", tmp_path, "--only=absent"], {"IMGTOOL_ARCH": "8.0"}
    imgtool(*command, env=env).refused(2, "absent")
    imgtool(*command, "--arch=8.0", env=env).refused(2, "The matrix varies what --arch sets")
