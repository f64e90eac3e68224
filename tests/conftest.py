import os

# oneDNN picks kernels, each with its own workspace, by instruction set. One set makes the measured peaks the
# same on every x86 machine; ONEDNN_MAX_CPU_ISA=ALL checks the bounds on the kernels of the machine at hand.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

# Workspace grows with threads, and the tests' limits are small.
torch.set_num_threads(2)
