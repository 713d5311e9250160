"""What GitHub Actions and GitLab CI provide and expect."""
