"""Keeps memory under the limit: what to drop, how to restore it, and how to run a kernel."""
