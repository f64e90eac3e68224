"""Adagrad that indexes a sparse gradient's rows. PyTorch's uses sparse arithmetic, which is slower."""

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

# From 0, the first step for a word would be the whole rate, however slight the gradient.
FIRST_SUM = 1e-5


class Adagrad(Optimizer):
    def __init__(self, params: ParamsT, lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"])

    def _update(self, weight: Tensor, gradient: Tensor, rate: float) -> None:
        state = self.state[weight]
        if not state:
            state["sum"] = torch.full_like(weight, FIRST_SUM)
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
            sums = state["sum"].index_select(0, rows).addcmul_(values, values)
            state["sum"][rows] = sums
            weight.index_add_(0, rows, sums.rsqrt_().mul_(values).mul_(-rate))
        else:
            weight.addcmul_(gradient, state["sum"].addcmul_(gradient, gradient).rsqrt(), value=-rate)
