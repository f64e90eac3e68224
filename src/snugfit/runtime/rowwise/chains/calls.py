"""A call as a chain sees it before it runs: its rule, and the layouts of its results."""

from typing import Any

from torch import Tensor

from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry, is_dense, tensors_in, unobserved
from snugfit.runtime.rowwise.chains import rules
from snugfit.runtime.rowwise.chains.lazy_rows import LazyRows, LazyStorage
from snugfit.runtime.rowwise.chains.terms import Operand, Output, is_compact
from snugfit.runtime.sizing.meta import meta_call, meta_result


class RuledCall:
    """A call that has a rule, with meta tensors laid out as its results."""

    def __init__(
        self, operator: Operator, args: Args, kwargs: Kwargs, likes: list[Tensor | None], rule: rules.Rule
    ) -> None:
        self.operator, self.args, self.kwargs, self.likes, self.rule = operator, args, kwargs, likes, rule
        self.tensors = tensors_in((args, kwargs))
        self.first = next(like for like in likes if like is not None)
        self.outputs = [
            None if like is None else Output(Geometry.of(like), labels)
            for like, labels in zip(likes, rule.outputs, strict=False)
        ]

    @staticmethod
    def of(operator: Operator, args: Args, kwargs: Kwargs, like: Tensor | None = None) -> "RuledCall | None":
        """None if it should be left to PyTorch. `like` is the layout of a result written in place."""
        try:
            with unobserved():
                result = meta_result(meta_call(operator, args, kwargs))
        except Exception:  # no meta kernel, or a bad call that the real kernel is about to explain
            return None
        likes = list(result) if isinstance(result, tuple) else [result]
        if like is not None:
            if (like.shape, like.dtype) != (likes[0].shape, likes[0].dtype):
                return None
            likes = [like]
        results = tensors_in(likes)
        is_plain = all(is_dense(each) and each.numel() and not each.is_complex() for each in results)
        if not (results and is_plain and all(is_compact(Geometry.of(each)) for each in results)):
            return None
        rule = rules.rule_for(operator, args, kwargs, results)
        return None if rule is None else RuledCall(operator, args, kwargs, likes, rule)

    def lazy_operands(self) -> list[tuple[LazyStorage, Operand]]:
        return [
            (storage, Operand(storage.term, storage.index, Geometry.of(tensor), labels))
            for tensor, labels in zip(self.tensors, self.rule.inputs, strict=True)
            if isinstance(tensor, LazyRows) and (storage := tensor.lazy_storage).is_lazy
        ]

    def packed(self, results: list[Any]) -> Any:
        """The operator's return value, given a tensor for each output that it has."""
        given = iter(results)
        filled = tuple(None if like is None else next(given) for like in self.likes)
        return filled[0] if len(filled) == 1 else filled

    @property
    def indices(self) -> list[int]:
        return [index for index, like in enumerate(self.likes) if like is not None]
