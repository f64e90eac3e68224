"""Text on disk and as tokens."""
