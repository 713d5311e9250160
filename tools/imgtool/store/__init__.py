"""All that imgtool keeps in its cache folder."""
