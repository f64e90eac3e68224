"""What CUDA's kernels allocate, as PyTorch's source shows. The allocator's counters then correct it."""
