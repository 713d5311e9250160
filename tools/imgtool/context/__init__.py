"""The project's files that enter an image."""
