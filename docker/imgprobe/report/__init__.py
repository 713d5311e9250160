"""Findings as text, Markdown and JUnit, as progress, and compared with a baseline."""
