"""Starts imgprobe where it is to run: under Docker, Slurm, Apptainer or Kubernetes."""
