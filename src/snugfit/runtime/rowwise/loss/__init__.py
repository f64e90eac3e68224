"""The tiled loss: finds a head (the product that gives the logits), and reduces its logits tile by tile."""
