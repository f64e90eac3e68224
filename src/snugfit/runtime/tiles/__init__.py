"""Computes what is too large a tile at a time: one call, or a chain of calls. Start with `labels`."""
