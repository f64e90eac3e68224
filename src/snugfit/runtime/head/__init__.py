"""The tiled loss head: logits stay unevaluated, and the loss is computed a tile of rows at a time."""
