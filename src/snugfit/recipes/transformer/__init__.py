"""The Transformer, with the flags, hyperparameters and files of Tensor2Tensor."""
