"""The `imgtool` command: one file for each subcommand. Each imports its work only when run, so `--help` is quick."""


def main() -> None:
    from imgtool.cli.app import app

    app(prog_name="imgtool")
