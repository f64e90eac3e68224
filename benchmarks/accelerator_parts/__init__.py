"""The parts of `accelerator.py`, and what runs their cases."""
