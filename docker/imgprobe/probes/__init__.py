"""The probes. Each module has functions that take a context and give steps, and `schedule` says which to call.

Those modules are imported only by the child process in the venv under test. The audit runs no code of a venv, and has
a package of its own.
"""
