"""Decides which steps run where, and runs each in a child process with a time limit."""
