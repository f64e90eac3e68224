"""Answers questions about a step without training: whether it fits, how fast, and what is wrong."""
