"""Starts imgprobe or a user's command where it is to run: under Docker, Slurm, Apptainer or Kubernetes."""
