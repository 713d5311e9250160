"""A workspace member."""

DEFAULT = "dense"
