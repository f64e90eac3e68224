"""The tiled loss: finds a head, keeps its logits lazy, and reduces them a tile at a time."""
