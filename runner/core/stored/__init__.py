"""The files that one run stores for another to read."""
