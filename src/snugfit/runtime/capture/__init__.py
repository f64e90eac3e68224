"""Observes the user's code, through a dispatch mode, saved-tensor hooks and a few patches."""
