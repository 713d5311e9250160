"""From a lock and an architecture set to a frozen Plan. Values in, values out."""
