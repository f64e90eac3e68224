"""What is in memory, and how each value was made."""
