"""Each recipe gives the training loop its data, model and loss."""
