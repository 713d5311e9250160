"""Talks to Docker: `Buildx` builds images, and `Daemon` does everything else."""
