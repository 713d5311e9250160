"""The config file: its schema, loading, matrix, waivers and secrets."""
