"""How gradients get from reductions to a projection's factors without the logits.

A reduction's backward only notes what it owes. Autograd then passes nothing along the logits' own history,
and reaches the projection after every use of it, where one pass over the tiles settles them all.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.devices import to_device
from snugfit.runtime.head import tiles
from snugfit.runtime.head.cells import Mask
from snugfit.runtime.head.context import Head
from snugfit.runtime.head.deferred import Deferred
from snugfit.runtime.head.results import Debt
from snugfit.runtime.head.sources import Operand, Projection
from snugfit.runtime.head.stand_in import as_array
from snugfit.runtime.head.tables import Account, Accounts
from snugfit.runtime.protocols import Worth
from snugfit.runtime.records import Kind


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, logits: list[Deferred], *factors: Tensor) -> Tensor:
        hidden, weight = factors[:2]
        # As in PyTorch's own linear, a factor is saved only if the other one needs its gradient.
        ctx.save_for_backward(
            hidden if weight.requires_grad else None, weight if hidden.requires_grad else None
        )
        ctx.set_materialize_grads(False)
        ctx.results, ctx.number = logits[0].expression.results, projection.number
        ctx.is_transposed = projection.is_transposed
        return logits.pop()

    @staticmethod
    def backward(ctx: Any, slope: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        totals: list[Tensor | None] = [None] * len(wanted)
        if (debt := ctx.results.debts.pop((internals.backward_id(), ctx.number), None)) is not None:
            with ctx.results.head.working():
                tiles.run(debt.uses, {debt.projection: debt.account.open(debt.projection)})
                ctx.results.finish_free()
            totals = debt.account.totals
        if slope is not None:  # from the uses that were not tiled
            hidden, weight = ctx.saved_tensors
            weight = weight.t() if ctx.is_transposed and weight is not None else weight
            matrix = slope.reshape(-1, slope.shape[-1])
            formulas = (lambda: matrix.mm(weight), lambda: matrix.t().mm(hidden), lambda: matrix.sum(0))
            for place in np.flatnonzero(wanted):
                part, total = formulas[place](), totals[place]
                totals[place] = part if total is None else total.add_(part)
        if ctx.is_transposed and totals[1] is not None:
            totals[1] = totals[1].t()
        return None, None, *totals


@dataclass(eq=False)
class Job:
    """A reduction of logits that have a gradient."""

    logits: Deferred
    axis: int
    reduction: tiles.Reduction
    results: tiles.Results
    counted: Mask  # the rows that have a gradient
    # A sum's gradients can be formed with its value and scaled later, which saves a third of the products.
    is_summed: bool
    prepared: Accounts | None = None

    def __post_init__(self) -> None:
        self.head: Head = self.logits.expression.head
        self.watches = self.logits.expression.watches
        self.version = internals.version(self.logits)
        self.trained = self.reduction.rows.trained
        self.originals = [source.unchanged_originals() or [] for source in self.trained]

    def give_up(self, needed_soon: Collection[Any]) -> None:
        self.prepared = None  # backward forms the same bits again

    def _accounts(self, factors: list[list[Tensor]]) -> Accounts:
        pairs = zip(self.trained, factors, strict=True)
        return {source: Account(source.as_factors(own)) for source, own in pairs}

    def to_save(self) -> list[Tensor]:
        """The originals. One that PyTorch's own product would not save gets a version counter of its own."""
        saved = []
        for source, own in zip(self.trained, self.originals, strict=True):
            is_read = [*source.wanted[1::-1], False] if isinstance(source, Projection) else [True]
            saved += [
                tensor if read else internals.data_of(tensor)
                for tensor, read in zip(own, is_read, strict=False)
            ]
        return saved

    def _use(self, rows: Mask, upstream: Tensor) -> tiles.Use:
        return tiles.Use(self.reduction, self.results, np.flatnonzero(rows), upstream)

    def _use_of_sum(self) -> tiles.Use:
        return self._use(self.counted, torch.ones_like(self.results.buffers[0]))

    def prepare(self) -> None:
        pool = self.head.pool
        # One set at a time: a loss per time step would otherwise hold a weight gradient for each.
        if any(getattr(other, "prepared", None) for other in pool.spares[Worth.TIME]):
            return
        use, accounts = self._use_of_sum(), self._accounts(self.originals)
        if pool.try_to_make_room(tiles.working_size(use, accounts)):
            self.prepared = _settled(use, accounts)
            pool.spares[Worth.TIME].append(self)
            totals = (total for account in accounts.values() for total in account.totals)
            pool.ledger.count((total for total in totals if total is not None), Kind.GRADIENTS)

    def pass_on(self, upstream: Tensor, saved: list[list[Tensor]]) -> list[Tensor | None]:
        """Gives the operands' gradients. The projections' wait for their own turn."""
        prepared, self.prepared = self.prepared, None
        if not all(source.unchanged_originals() for source in self.trained):
            prepared = None  # autograd multiplies the old logits' gradient with the factors as they are now
        accounts = self._accounts(saved)
        debts = {
            source: self.logits.expression.results.debts.setdefault(
                (internals.backward_id(), source.number), Debt(source, account)
            )
            for source, account in accounts.items()
            if isinstance(source, Projection)
        }
        if self.is_summed:
            accounts = prepared or _settled(self._use_of_sum(), accounts)
            scale = upstream[0, 0] if self.counted.any() else 0  # the mean of no rows has an infinite one
            for source, account in accounts.items():
                _scale(account, scale, debts[source].account if isinstance(source, Projection) else account)
        else:
            is_nonzero = as_array((upstream != 0).any(1))
            use = self._use(self.counted if is_nonzero is None else self.counted & is_nonzero, upstream)
            if len(accounts) == len(debts) == 1:
                next(iter(debts.values())).uses.append(use._replace(upstream=upstream.clone()))
            else:
                _settled(use, accounts | {source: debt.account for source, debt in debts.items()})
        totals = [(source, accounts[source].totals[0]) for source in accounts if isinstance(source, Operand)]
        return [None if total is None else operand.as_given(total) for operand, total in totals]

    def gradient_of_logits(self, upstream: Tensor) -> Tensor:
        """The untiled gradient, for a hook on the logits or a derivative of higher order."""
        if internals.version(self.logits) != self.version:
            raise RuntimeError(
                "the logits have been modified by an inplace operation since they were reduced, and a hook "
                "or a derivative of higher order needs them as they were: clone them before changing them"
            )
        create_graph = torch.is_grad_enabled()
        with internals.no_torch_function(), internals.no_autocast(), torch.enable_grad():
            alias = self.logits.view_as(self.logits)  # so that hooks on the logits do not fire twice
            rows = to_device(np.flatnonzero(self.counted), upstream.device)
            matrix = alias.movedim(self.axis, -1).reshape(len(self.counted), -1)
            if not len(rows):  # zeros, which a derivative of higher order can go through
                return torch.autograd.grad(matrix[:0].square().sum(), alias, create_graph=create_graph)[0]
            value = self.reduction(matrix if self.counted.all() else matrix.index_select(0, rows), rows)[0]
            slope = upstream.index_select(0, rows).to(value.dtype)
            return torch.autograd.grad(value, alias, slope, create_graph=create_graph)[0]


def _settled(use: tiles.Use, accounts: Accounts) -> Accounts:
    tiles.run([use], {source: account.open(source) for source, account in accounts.items()})
    return accounts


def _scale(account: Account, scale: Tensor | int, into: Account) -> None:
    parts = [None if total is None else total.mul_(scale) for total in account.totals]
    if into is account or not into.totals:
        into.totals = parts
        return
    for total, part in zip(into.totals, parts, strict=True):
        if total is not None and part is not None:
            total.add_(part)


class Reduce(torch.autograd.Function):
    """Gives a reduction's first result its history. Inputs are the logits, then the trained operands."""

    @staticmethod
    def of(job: Job, result: Tensor) -> Tensor:
        pairs = zip(job.trained, job.originals, strict=True)
        operands = [own[0] for source, own in pairs if isinstance(source, Operand)]
        with_history: Tensor = Reduce.apply(job, [result], job.logits, *operands)
        return with_history

    @staticmethod
    def forward(ctx: Any, job: Job, result: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(*job.to_save())
        ctx.set_materialize_grads(False)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        job: Job = ctx.job
        if not internals.backward_keeps_graph():
            del ctx.job  # a loss that is kept for a log must not keep the hidden states
        nothing = (None,) * (len(ctx.needs_input_grad) - 3)
        if upstream is None:
            return None, None, None, *nothing
        if upstream.dim() == job.logits.dim():
            upstream = upstream.movedim(job.axis, -1)
        upstream = upstream.reshape(job.results.buffers[0].shape)
        if torch.is_grad_enabled() or any(watch.is_set for watch in job.watches):
            job.prepared = None
            return None, None, job.gradient_of_logits(upstream), *nothing
        with job.head.working():
            factors = [[next(saved) for _ in own] for own in job.originals]
            return None, None, None, *job.pass_on(upstream, factors)
