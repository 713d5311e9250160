"""The `imgtool` command. Only options live here and in `app`; each command's work is imported when it runs."""


def main() -> None:
    from imgtool.cli.app import app

    app(prog_name="imgtool")
