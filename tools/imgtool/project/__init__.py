"""Reads a project from the disk, and asks uv about its lock."""
