"""Runs the runtime's tests and the benchmarks on this machine's accelerator, and lists what failed.

python benchmarks/accelerator.py [--device cpu]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

found = torch.accelerator.current_accelerator(check_available=True)
parser = argparse.ArgumentParser()
parser.add_argument("--device", default=found and found.type, help="a kind of device, such as cuda")
device = parser.parse_args().device
if device is None:
    sys.exit(f"PyTorch {torch.__version__} finds no accelerator.")

commands = [
    f"-m pytest tests/runtime -q -k {device}",
    *(f"-m snugfit bench {name} --rounds 3 --device {device}" for name in ("llama", "vit", "words", "dpo")),
    *(
        f"-m snugfit bench {name} --rounds 3 --device {device} --compile-blocks"
        for name in ("gpt2", "resnet")
    ),
    f"benchmarks/gpt2_xl.py --device {device}",
]
failed = []
for command in commands:
    print(f"python {command}", flush=True)
    if subprocess.run([sys.executable, *command.split()], cwd=Path(__file__).parents[1]).returncode:
        failed.append(f"Failed: python {command}")
sys.exit("\n".join(failed) or None)
