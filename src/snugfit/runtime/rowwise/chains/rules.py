"""Says along which dimensions an operator can be cut up.

A rule labels the dimensions of a call's tensors, as `einsum` does. Cutting the same range from each dimension
with one label gives that range of the results. A result that lacks the label is a total over the ranges. A
dimension labelled None is never cut.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import tensors_in
from snugfit.runtime.rowwise.lazy_tensor import is_elementwise

Labels = tuple[int | None, ...]
Box = dict[int, tuple[int, int]]  # the start and length of a range, for each label that is cut


class Rule(NamedTuple):
    """The labels of one call's tensors, in the order of `tensors_in`."""

    inputs: list[Labels]
    outputs: list[Labels]
    narrows: bool = False  # a product, attention or a reduction that drops a dimension: it ends a chain
    combine: Callable[..., Any] = Tensor.add_  # adds a range's result to a total, in place
    averages: bool = False  # each range's result counts by its share of the rows
    selects: bool = False  # it hands out some of its first tensor's elements, to be compared with them
    adapt: Callable[[Args, Kwargs, Box], tuple[Args, Kwargs]] | None = None  # for arguments that are sizes


class _Call(NamedTuple):
    """A call, with its tensors and the rank of its first result."""

    operator: Operator
    args: Args
    kwargs: Kwargs
    inputs: list[Tensor]
    rank: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.operator.argument(name, self.args, self.kwargs, default)


# Products, each with the position of its left factor, and those of a left factor and a packed weight.
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
PACKED_PRODUCTS = {"bitsandbytes::gemm_4bit", "_weight_int8pack_mm"}
CONSTANTS = {"full", "ones", "zeros", "new_full", "new_ones", "new_zeros"}
CONSTANTS_LIKE = {"full_like", "ones_like", "zeros_like"}
BUFFERS = {"new_empty_strided", "new_zeros"}  # autograd makes these for a view that was changed in place
# These treat each element alone, though PyTorch does not tag them as pointwise.
_UNTAGGED = {
    "_prelu_kernel", "_prelu_kernel_backward", "_to_copy", "elu_backward", "fill", "floor_divide",
    "hardshrink_backward", "hardsigmoid_backward", "hardswish", "hardswish_backward", "hardtanh_backward",
    "leaky_relu_backward", "log_sigmoid_backward", "log_sigmoid_forward", "mish_backward",
    "softplus_backward", "softshrink_backward", *CONSTANTS_LIKE,
}  # fmt: skip
# These round correctly or not at all, so an element has the same bits in a tile of any height.
_EXACT = {
    "_to_copy", "abs", "add", "bitwise_and", "bitwise_not", "bitwise_or", "clamp", "clone", "div", "eq", "ge",
    "gt", "le", "logical_and", "logical_not", "logical_or", "lt", "masked_fill", "maximum", "minimum", "mul",
    "ne", "neg", "sub", "where", *CONSTANTS, *CONSTANTS_LIKE,
}  # fmt: skip


def _labels(rank: int, *whole: int) -> Labels:
    uncut = {dim % rank for dim in whole} if rank else ()
    return tuple(None if dim in uncut else dim for dim in range(rank))


def _broadcast(labels: Labels, tensor: Tensor) -> Labels:
    return labels[len(labels) - tensor.dim() :]


def _whole(tensors: list[Tensor]) -> list[Labels]:
    return [(None,) * tensor.dim() for tensor in tensors]


def _elementwise(call: _Call) -> Rule:
    labels = _labels(call.rank)
    return Rule([_broadcast(labels, tensor) for tensor in call.inputs], [labels, labels])


def _along(call: _Call, default: int = -1) -> Rule | None:
    labels = _labels(call.rank, call.get("dim", default))
    is_regular = all(tensor.dim() == call.rank for tensor in call.inputs)
    return Rule([labels] * len(call.inputs), [labels]) if is_regular else None


def _padding(call: _Call) -> Rule:
    labels = _labels(call.rank, *range(-(len(call.args[1]) // 2), 0))
    return Rule([labels], [labels])


def _resized(place: int, args: Args, kwargs: Kwargs, box: Box) -> tuple[Args, Kwargs]:
    sizes = [box[dim][1] if dim in box else size for dim, size in enumerate(args[place])]
    return (*args[:place], sizes, *args[place + 1 :]), kwargs


def _constant(call: _Call) -> Rule:
    return Rule(
        _whole(call.inputs), [_labels(call.rank)], adapt=functools.partial(_resized, len(call.inputs))
    )


def _gradient_of_part(call: _Call) -> Rule:
    """The backward of `slice` or `select`, which puts a gradient among zeros."""
    labels = _labels(call.rank, call.get("dim"))
    given = labels if call.inputs[0].dim() == call.rank else tuple(dim for dim in labels if dim is not None)
    return Rule([given], [labels], adapt=functools.partial(_resized, 1))


def _stack(call: _Call) -> Rule:
    labels = _labels(call.rank, call.get("dim", 0))
    return Rule([tuple(dim for dim in labels if dim is not None)] * len(call.inputs), [labels])


def _triangle(call: _Call) -> Rule:
    rank, diagonal = call.rank, call.get("diagonal", 0)

    def shifted(args: Args, kwargs: Kwargs, box: Box) -> tuple[Args, Kwargs]:
        first_row, first_column = (box.get(dim, (0, 0))[0] for dim in (rank - 2, rank - 1))
        return (args[0], diagonal + first_row - first_column), {}

    return Rule([_labels(rank)], [_labels(rank)], adapt=shifted)


def _reduction(call: _Call, combine: Callable[..., Any] | None = None, averages: bool = False) -> Rule | None:
    """Without `combine`, the reduced dimensions are not cut."""
    rank, dims = call.inputs[0].dim(), call.get("dim")
    kept = _labels(rank, *([dims] if isinstance(dims, int) else dims or range(rank)))
    keeps_dims = call.rank == rank
    if keeps_dims and dims == []:  # for `all` and `any`, that means no dimension
        return None
    labels = kept if keeps_dims else tuple(dim for dim in kept if dim is not None)
    given = _labels(rank) if combine else kept
    return Rule([given], [labels, labels], not keeps_dims, combine or Tensor.add_, averages)


def _extreme(call: _Call) -> Rule | None:
    """A maximum with `keepdim` stays lazy, so it is computed in the same tile as what is compared with it."""
    rank, dims = call.inputs[0].dim(), call.get("dim")
    is_last = dims in (-1, rank - 1, [-1], [rank - 1])
    rule = _reduction(call) if is_last and len(call.inputs) == 1 else None
    return rule and rule._replace(selects=rule.narrows)


def _indexed(call: _Call) -> Rule | None:
    """`gather` or `scatter`, with an index for every row. Neither broadcasts, so the sizes must match."""
    if (rule := _along(call)) is None:
        return None
    sizes = {
        tuple(size for size, label in zip(each.shape, rule.outputs[0], strict=True) if label is not None)
        for each in call.inputs
    }
    is_gather = call.operator.name == "gather"
    return rule._replace(narrows=is_gather, selects=is_gather) if len(sizes) == 1 else None


def _product(call: _Call) -> Rule:
    *batch, row, column = labels = _labels(call.rank)
    added = [_broadcast(labels, tensor) for tensor in call.inputs[:-2]]
    inner = None if added else call.rank  # a total over ranges would add the bias more than once
    return Rule([*added, (*batch, row, inner), (*batch, inner, column)], [labels], narrows=True)


def _packed_product(call: _Call) -> Rule:
    labels = _labels(call.rank, -1)
    return Rule([labels, *_whole(call.inputs[1:])], [labels], narrows=True)


def _layer_norm(call: _Call) -> Rule | None:
    given, weight = call.get("input"), call.get("weight")
    if given.is_cpu and given.itemsize < 4 and (weight is None or weight.dtype == given.dtype):
        return None  # the kernel's statistics are then in half precision, and the meta kernel's are not
    labels = _labels(call.rank, *range(-len(call.get("normalized_shape")), 0))
    # Backward also reads the gradient, the mean and the reciprocal deviation by rows.
    rows = 1 if call.operator.name == "native_layer_norm" else 4
    others = [labels] * 2 if rows == 1 else [(None,) * len(call.get("normalized_shape"))] * 2
    return Rule([*[labels] * rows, *_whole(call.inputs[rows:])], [labels, *others])


def _attention(call: _Call) -> Rule | None:
    """The fused kernel and its backward. A causal flag or dropout would depend on where a range starts."""
    mask = call.get("attn_mask")
    if mask is None or call.get("is_causal") or call.get("dropout_p") or call.rank != 4:
        return None
    head = 1 if call.get("query").shape[1] == call.get("key").shape[1] else None
    queries, keys, totals = (0, head, 2, None), (0, head, None, None), (0, head, 2)
    masked = _broadcast(queries, mask)
    if call.get("grad_out") is None:
        return Rule([queries, keys, keys, masked], [queries, totals], narrows=True)
    return Rule([queries, queries, keys, keys, queries, totals, masked], [queries, keys, keys], narrows=True)


_NAMES_BY_RULE: dict[Callable[[_Call], Rule | None], str] = {
    _along: """_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum
        glu glu_backward""",
    functools.partial(_along, default=0): "cat",
    _stack: "stack",
    _padding: "constant_pad_nd",
    _constant: " ".join(CONSTANTS),
    _gradient_of_part: "slice_backward select_backward",
    _triangle: "tril triu",
    functools.partial(_reduction, combine=Tensor.add_): "sum",
    functools.partial(_reduction, combine=Tensor.add_, averages=True): "mean",
    functools.partial(_reduction, combine=Tensor.logical_and_): "all",
    functools.partial(_reduction, combine=Tensor.logical_or_): "any",
    _reduction: "logsumexp var std",
    _extreme: "amax amin max min linalg_vector_norm",
    _indexed: "gather scatter scatter_add",
    _product: " ".join(PRODUCTS),
    _packed_product: " ".join(PACKED_PRODUCTS),
    _layer_norm: "native_layer_norm native_layer_norm_backward",
    _attention: """_scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_flash_attention_for_cpu_backward""",
}
_RULES = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names.split()}


def treats_elements_alone(operator: Operator) -> bool:
    return is_elementwise(operator) or operator.name in _UNTAGGED


def is_exact(operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Whether the call's bits are the same however it is cut up. A product's are not, and nor are `exp`'s."""
    is_one_step = operator.argument("alpha", args, kwargs, 1) == 1 and not kwargs.get("rounding_mode")
    return operator.name in _EXACT and is_one_step


def has_rule(operator: Operator) -> bool:
    is_known = treats_elements_alone(operator) or operator.name in _RULES
    return is_known and not operator.changes_arguments


def rule_for(operator: Operator, args: Args, kwargs: Kwargs, results: list[Tensor]) -> Rule | None:
    """The rule for a call that `has_rule` accepts, given its meta results. None if it cannot be cut up."""
    inputs = tensors_in((args, kwargs))
    call = _Call(operator, args, kwargs, inputs, results[0].dim())
    if treats_elements_alone(operator):
        # On an accelerator, the buffer of `log_sigmoid` is empty, and the meta kernel's is not.
        return None if operator.name == "log_sigmoid_forward" and not inputs[0].is_cpu else _elementwise(call)
    is_scalar = bool(inputs) and not inputs[0].dim() and operator.name not in (*CONSTANTS, *PRODUCTS)
    return None if is_scalar else _RULES[operator.name](call)
