"""Says by reading files alone whether an image, a venv, a wheel or a library can work on each target."""
