"""Gives each Triton an assembler that knows the target GPUs."""
