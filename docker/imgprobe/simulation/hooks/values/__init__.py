"""Gives the tensors of a simulated job their values.

Each operation takes its CUDA path, which the simulator checks. The CPU then computes the result if it is small, or is
made of integers or masks. Any other result is made up, and so is all that is computed from it.
"""

from .dispatch import hide_from_dynamo, install

__all__ = ["hide_from_dynamo", "install"]
