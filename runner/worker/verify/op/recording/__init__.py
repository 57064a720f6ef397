"""Describes a call as plain data, and makes the same call again from that description."""
