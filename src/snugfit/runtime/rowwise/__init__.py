"""Matrices that are never made whole, because each row can be computed without the others."""
