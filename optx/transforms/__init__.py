"""One module for each transform. Their public names are exported from `optx`."""
