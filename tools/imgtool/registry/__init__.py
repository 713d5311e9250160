"""Images by name: references, labels, registries and the SBOM."""
