"""Gives verified images their names: in the Docker daemon (tag) and in a registry (push, promote)."""
