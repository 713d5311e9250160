"""Talks to the Docker engine: buildx for builds, and the SDK for everything else."""
