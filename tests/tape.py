"""A fake of CUDA graphs, so that the logic around them is tested on a CPU too."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def list_tensors(values):
    return [t for t in tree_leaves(values) if isinstance(t, torch.Tensor)]


class Tape(TorchDispatchMode):
    """Like a graph, it repeats the same operations on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.initial_memory = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        kwargs = kwargs or {}
        for t in list_tensors((args, kwargs)):
            memory = t.untyped_storage()
            if memory.data_ptr() not in self.initial_memory:
                self.initial_memory[memory.data_ptr()] = memory, memory.clone()
        out = func(*args, **kwargs)
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, out))
            self.calls.append((func, *detached))
        return out

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, out in self.calls:
                for old, new in zip(list_tensors(out), list_tensors(func(*args, **kwargs))):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def capture_graph(function, device, memory_pool_graph=None):
    """As `fasttab.backends.cuda_graphs.capture_graph`. Nothing that was recorded has taken effect."""
    tape, rng = Tape(), torch.get_rng_state()
    try:
        with tape:
            return tape, function()
    finally:
        torch.set_rng_state(rng)
        for memory, old in tape.initial_memory.values():
            memory.copy_(old)
