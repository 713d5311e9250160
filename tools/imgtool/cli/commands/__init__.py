"""Each command's options. Its work is imported only when it runs, which keeps `--help` quick."""
