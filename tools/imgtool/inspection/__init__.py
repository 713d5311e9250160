"""Describes an image, and compares two, for `inspect` and `diff`."""
