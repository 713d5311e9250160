"""Reads a hand-written Dockerfile into the keys of a config, for `imgtool init`."""
