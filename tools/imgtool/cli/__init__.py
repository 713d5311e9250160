"""The `imgtool` command. Options are in `commands`, and the order of each command's work is in a module of its own."""


def main() -> None:
    from imgtool.cli.app import app

    app(prog_name="imgtool")
