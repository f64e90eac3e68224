"""A recurrent encoder-decoder with attention, after Texar's example."""
