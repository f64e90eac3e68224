"""Facts about PyTorch's tensors, operators and devices. Nothing here knows of a budget."""
