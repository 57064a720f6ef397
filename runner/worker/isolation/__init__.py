"""Keeping one case from affecting the next, though they share a process."""
