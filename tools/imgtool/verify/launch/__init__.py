"""Verifies where there is no Docker: under Slurm, under Apptainer, or as a Kubernetes Job."""
