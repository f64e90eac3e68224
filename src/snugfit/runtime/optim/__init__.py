"""Keeps an optimizer's state and update under the limit."""
