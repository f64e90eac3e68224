"""Graph in, schedule out. Nothing here imports torch."""
