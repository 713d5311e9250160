"""Reads ELF files and the GPU code in them."""
