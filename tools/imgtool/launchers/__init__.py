"""Starts imgprobe where it is to run: on this machine, or under Docker, Slurm, Apptainer or Kubernetes."""
