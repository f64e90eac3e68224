"""Mixed precision: weights stay in fp32, and the loss is computed under autocast."""

from typing import Any

import torch

from snugfit.errors import InputError

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self._device, self._dtype = device, _TYPES.get(name)
        if name == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise InputError(f"{device} cannot compute in bf16: use --precision fp16")
        self.scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")

    def autocast(self) -> Any:
        # Its cache would hold a second copy of every weight until the forward pass ends.
        return torch.autocast(self._device.type, self._dtype, self._dtype is not None, cache_enabled=False)
