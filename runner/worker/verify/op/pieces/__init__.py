"""Cuts a large call into smaller calls of the same op, so that its reference fits in memory."""
