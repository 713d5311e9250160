"""The order of each command's work. Start with build.py."""
