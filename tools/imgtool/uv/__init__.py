"""Runs uv."""
