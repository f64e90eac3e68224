"""Judges a call that narrows a lazy tensor: whether its result stays lazy, and whether it can wait."""

from typing import Any

from snugfit.runtime.tiles.build import is_row_wise, lazy_operands
from snugfit.runtime.tiles.calls import RuledCall
from snugfit.runtime.tiles.lazy_tensor import LazyTensor, as_array, is_lazy
from snugfit.runtime.tiles.partial import MOST_ELEMENTS
from snugfit.runtime.tiles.terms import Term, with_ancestors

_FAR_LARGER = 4


def is_read_alone(tensor: LazyTensor) -> bool:
    """Whether it is a small part of its storage, or one number for each row."""
    return tensor.lazy_storage.width == 1 or _FAR_LARGER * tensor.numel() <= tensor.lazy_storage.numel


def stays_wide(call: RuledCall, term: Term) -> bool:
    """Whether a product's lazy factor and its result are both far larger than all the chain's inputs."""
    storages = [storage for storage, _ in lazy_operands(call, term)]
    sizes = [kept.numel for storage in storages for kept in storage.inputs.values()]
    sizes += [operand.view.extent for operand in term.operands if operand.output is None]
    least = min([call.first.numel(), *(storage.numel for storage in storages)])
    return is_row_wise(term, term.spaces[0]) and least >= _FAR_LARGER * max(sizes, default=0)


def is_across(call: RuledCall, term: Term) -> bool:
    """Whether the call needs a head's columns whole, and an earlier one its rows, or the other way round.

    Both gradients must come from one pass, so the later call leaves no term that can be cut only its way.
    """
    own = [space for space in term.spaces if is_row_wise(term, space) and space.lead.root.is_product]
    origins = (each.origin for each in term.operands if isinstance(each.origin, Term))
    if len(own) != 1 or all(len(origin.spaces) < 2 for origin in origins):
        return False
    products = [each.product for each in with_ancestors([term]) if each.product is not None]
    for product in products:
        product.cut_by = product.cut_by or own[0].lead
    found = any(each.cut_by and each.cut_by.root is not own[0].lead.root for each in products[-1:])
    term.spaces = own if not found or call.rule.selects else term.spaces
    return found


def note_selection(call: RuledCall, term: Term) -> bool:
    """False for labels' log-probabilities, which are not taken to be compared with the others."""
    origin, is_gather = term.operands[0].origin, call.operator.name == "gather"
    if not isinstance(origin, Term) or (is_gather and origin.operator.name == "_log_softmax"):
        return False
    for ancestor in with_ancestors([origin]):
        if ancestor.product is not None:
            ancestor.product.is_compared = True
    return True


def can_wait(call: RuledCall, term: Term) -> bool:
    """Whether the call turns each row into a few numbers. An MLP's statistics stay plain terms."""
    size, widest = call.first.numel(), max((each.numel for each, _ in lazy_operands(call, term)), default=0)
    is_small = size <= MOST_ELEMENTS and _FAR_LARGER * size <= widest
    if not (is_small and term.spaces and is_row_wise(term, term.spaces[0])) or call.operator.uses_blas:
        return False
    if call.operator.name == "gather" and (index := as_array(call.args[2])) is not None:
        # An index that is out of range must fail on its own line.
        return bool(index.min() >= 0 and index.max() < call.args[0].shape[call.args[1]])
    return term.is_of_head or call.rule.narrows or all(map(is_read_alone, filter(is_lazy, call.tensors)))


def by_rows(call: RuledCall, term: Term) -> Any:
    """A sum or a mean over rows, as one for each row, which can wait, and one of those."""
    [operand], output = term.operands, term.outputs[0]
    if not (term.spaces and term.is_of_head and output) or is_row_wise(term, term.spaces[0]):
        return None
    kept, sizes = {*term.spaces[0].labels, *output.labels}, operand.view.size
    if not (
        dims := [dim for dim, label in enumerate(operand.labels) if label not in kept and sizes[dim] > 1]
    ):
        return None
    of_rows = getattr(call.args[0], call.operator.name)(dims, keepdim=True, **call.kwargs)
    return call.operator.func(of_rows, *call.args[1:], **call.kwargs)
