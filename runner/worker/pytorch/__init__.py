"""Thin layers over torch itself: its private names, dtypes, global settings, modes and errors."""
