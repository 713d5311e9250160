"""Reads and makes locks with uv, and knows how to reach their package indexes."""
