"""Reference implementations to benchmark against. Each module lists its cases in `CASES`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True)
class Case:
    """A fasttab architecture and a peer's network of the same size."""

    name: str  # For the command line and the table; also the architecture's name, unless `arch` is given
    peer: str  # The peer's package
    # Takes the cardinalities (including the unknown code) and the continuous column count. Returns a module that maps
    # `(x_cat, x_cont)` to `[rows, 1]`, `[rows, members, 1]`, or a pair of that and an auxiliary loss
    build: Callable[[list[int], int], nn.Module]
    goal: float  # The target speedup of fasttab's training step
    config: dict = field(default_factory=dict)
    arch: str | None = None
    n_cat: int = 8
    n_cont: int = 8


class ForwardAdapter(nn.Module):
    """Wrap `forward(*modules, x_cat, x_cont)` as a module, for a peer with a different call signature."""

    def __init__(self, forward, *modules):
        super().__init__()
        self.forward_function = forward
        self.submodules = nn.ModuleList(modules)

    def forward(self, x_cat, x_cont):
        return self.forward_function(*self.submodules, x_cat, x_cont)
