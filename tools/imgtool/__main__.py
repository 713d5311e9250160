"""Starts the `imgtool` command."""

import atexit
import gc


def main() -> None:
    # Importing makes many objects and little garbage, and collecting it took a tenth of a short command's time.
    gc.set_threshold(200_000)
    # Python would also search all of them for garbage as it exits, which took a fifth of an unchanged build's time.
    atexit.register(gc.freeze)
    from imgtool.commands import app

    app(prog_name="imgtool")


if __name__ == "__main__":
    main()
