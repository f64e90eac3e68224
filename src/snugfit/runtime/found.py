"""The models and optimizers that a budget has come across. It keeps none of them alive."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

from torch.nn import Module
from torch.optim import Optimizer

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.modules import members_of
from snugfit.runtime.pytorch.weak import alive, nothing

T = TypeVar("T")


class Found(Collection[T]):
    """A weak set that goes by identity, and keeps its order."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self.refs = {id(item): weakref.ref(item) for item in items}

    def add(self, item: T) -> bool:
        """False if the item was there already."""
        if is_new := item not in self:
            self.refs[id(item)] = weakref.ref(item)
        return is_new

    def replace(self, items: Iterable[T]) -> None:
        self.refs = Found(items).refs

    def __contains__(self, item: object) -> bool:
        return self.refs.get(id(item), nothing)() is item

    def __iter__(self) -> Iterator[T]:
        return alive(list(self.refs.values()))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class FoundParts:
    """`models` are the outermost of the modules that have been found, as of the latest `settle`."""

    def __init__(self) -> None:
        self.modules: Found[Module] = Found()
        self.models: Found[Module] = Found()
        self.optimizers: Found[Optimizer] = Found()

    def add_with_children(self, module: Module) -> None:
        for each in module.modules():
            self.modules.add(each)

    def settle(self) -> None:
        # A module is found when its first weight is registered, which may be halfway through `__init__`.
        modules = list(self.modules)
        children = {id(child) for each in modules for child in internals.children_of(each).values()}
        outermost = [each for each in modules if id(each) not in children]
        # Modules that refer to each other in a circle have no outermost one.
        inside = {id(each) for model in outermost for each in Module.modules(model)}
        for module in modules:
            if id(module) not in inside:
                outermost.append(module)
                inside.update(map(id, Module.modules(module)))
        self.modules.replace(modules)
        self.models.replace(each for each in outermost if any(members_of([each])))
        self.optimizers.replace(list(self.optimizers))
