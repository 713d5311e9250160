"""The `imgtool` command: one file for each subcommand. Each imports its work only when run, so `--help` is quick."""

import gc


def main() -> None:
    # Importing makes many objects and little garbage, and collecting it took a tenth of a short command's time.
    gc.set_threshold(200_000)
    from imgtool.cli.app import app

    app(prog_name="imgtool")
