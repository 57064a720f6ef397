"""Recognising secrets, and keeping them out of everything that we print or write."""
