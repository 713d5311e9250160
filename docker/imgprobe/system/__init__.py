"""Finds out what the machine or the image has: GPUs, venvs, toolkits and system libraries."""
