"""Hears what the user's code does, through a dispatch mode, saved-tensor hooks and a few patches."""
