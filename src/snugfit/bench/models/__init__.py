"""The four models that memonger checkpointed by hand, as plain modules."""
