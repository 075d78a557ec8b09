"""Time each architecture's `fit`, per step, against a peer's network in a minimal training loop with fused AdamW.

.venv-peers/bin/python benchmarks/archs.py [NAME ...] [--cpu-time] [--matmuls]

Memory is the peak tensor allocation during training, including the weights and the optimiser's state.
"""

import argparse
import importlib
import itertools
import os
import pkgutil
import time
import warnings
from functools import partial

import peers
import torch
from common import get_column_names, make_table, print_table, time_calls
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from fasttab.all import TabularDataLoaders, tabular_learner

BS = 256
MAX_STEPS = 200
PREDICTED_ROWS = 1024
MATMUL_OPERATORS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "_linear_pointwise"}


def load_cases():
    modules = [importlib.import_module(f"peers.{m.name}") for m in pkgutil.iter_modules(peers.__path__)]
    return {case.name: case for module in modules for case in module.CASES}


class FasttabRunner:
    def __init__(self, case, df, dls):
        self.df = df
        self.dls = dls
        self.learn = tabular_learner(dls, arch=case.arch or case.name, config=case.config, lr=1e-3)
        self.net = self.learn.model

    def make_train_function(self, steps):
        dls = self.dls.with_rows(self.df[: steps * BS], valid_pct=0, bs=BS)

        def run_steps():
            self.learn.dls = dls
            with self.learn.no_bar(), self.learn.no_logging():
                self.learn.fit(1)

        return run_steps


class PeerRunner:
    def __init__(self, case, dls, rows):
        with rows[0].device:  # Some peers have unregistered tensors, which `to` does not move
            self.net = case.build([len(levels) + 1 for levels in dls.encoder.levels], case.n_cont).to(rows[0].device)
        # Fused AdamW requires contiguous parameters, and the peer's GATE masks are strided views
        for p in self.net.parameters():
            p.data = p.data.contiguous()
        self.opt = torch.optim.AdamW(self.net.parameters(), 1e-3, fused=True)
        self.batches = [t.split(BS) for t in rows]

    def make_train_function(self, steps):
        def run_steps():
            self.net.train()
            for x_cat, x_cont, y in itertools.islice(zip(*self.batches), steps):
                out = self.net(x_cat, x_cont)
                out, *penalty = out if isinstance(out, tuple) else (out,)
                sum(penalty, (out.reshape(BS, -1) - y).square().mean()).backward()
                self.opt.step()
                self.opt.zero_grad()

        return run_steps


def measure_peak_megabytes(net, train):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    state_bytes = sum(t.nbytes for t in (*net.parameters(), *net.buffers()))
    return (state_bytes + max(itertools.accumulate(n for _, n in events))) / 2**20


class MatmulRecorder(TorchDispatchMode):
    """Record the matrix multiplications of one step. Calling the recorder replays only those."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        with self:
            step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in MATMUL_OPERATORS:
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    @torch.no_grad()
    def __call__(self):
        for func, args, kwargs in self.calls:
            func(*args, **kwargs)


def make_repeat_factory(call):
    def repeat(n):
        for _ in range(n):
            call()

    return lambda n: partial(repeat, n)


def measure_step_milliseconds(factories, seconds, clock):
    """Return the time per step of each `factory(steps)`, over up to three rounds of about `seconds` each."""
    single_step_seconds = time_calls(*(factory(1) for factory in factories), rounds=1, warm_up=False, clock=clock)
    steps = [min(max(int(seconds / t), 1), MAX_STEPS) for t in single_step_seconds]
    calls = [factory(n) for factory, n in zip(factories, steps)]
    rounds = 3 if max(single_step_seconds) < 2 else 1
    return [1e3 * t / n for t, n in zip(time_calls(*calls, rounds=rounds, warm_up=False, clock=clock), steps)]


def benchmark_case(case, seconds, clock, matmuls):
    torch.manual_seed(0)
    df = make_table(MAX_STEPS * BS, case.n_cat, case.n_cont).drop(columns="label")
    dls = TabularDataLoaders.from_df(df, y_names="y", **get_column_names(df), valid_pct=0, bs=BS, device="cpu")
    rows = dls.train.sample_rows(len(df))
    runners = PeerRunner(case, dls, rows), FasttabRunner(case, df, dls)
    memory = [measure_peak_megabytes(runner.net, runner.make_train_function(2)) for runner in runners]
    matmul_factories = (
        [make_repeat_factory(MatmulRecorder(runner.make_train_function(1))) for runner in runners] if matmuls else []
    )
    step = measure_step_milliseconds(
        [*(runner.make_train_function for runner in runners), *matmul_factories], seconds, clock
    )
    x = [t[:PREDICTED_ROWS] for t in rows[:2]]
    with torch.no_grad():
        predict = measure_step_milliseconds(
            [make_repeat_factory(partial(runner.net.eval(), *x)) for runner in runners], seconds / 3, clock
        )
    return {
        "Architecture": case.name,
        "Peer": case.peer,
        "Peer's step, ms": step[0],
        "fasttab": step[1],
        "Training ratio": step[0] / step[1],
        "Goal": case.goal,
        **dict(zip(["Peer's matmuls, ms", "Our matmuls"], step[2:])),
        f"Peer's {PREDICTED_ROWS:,} predictions, ms": predict[0],
        "Our predictions": predict[1],
        "Inference ratio": predict[0] / predict[1],
        "Peer's memory, MB": memory[0],
        "Our memory": memory[1],
    }


def main():
    cases = load_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine under load")
    parser.add_argument("--matmuls", action="store_true", help="also time the matrix multiplications in isolation")
    parser.add_argument("--seconds", type=float, default=0.7, help="the duration of each training round")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in cases]:
        parser.error(f"unknown {', '.join(unknown)}; choose from {', '.join(cases)}")
    warnings.filterwarnings("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Disables the profiler's logging
    torch.set_num_threads(args.threads)
    clock = time.process_time if args.cpu_time else time.perf_counter
    print_table([benchmark_case(cases[name], args.seconds, clock, args.matmuls) for name in args.names or cases])


if __name__ == "__main__":
    main()
