"""What the CPU's kernels allocate. Each module bounds one kind of operator, and `rules` joins them."""
