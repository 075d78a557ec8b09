"""Two real processes on gloo, over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import distributed_worker
import numpy as np
import pytest
import torch
from helpers import make_table
from torch.testing import assert_close

from fasttab.all import list_archs


def launch_workers(launcher, output_directory):
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        port = str(s.getsockname()[1])
    script, options = distributed_worker.__file__, f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = {
        "torchrun": f"-m torch.distributed.run {options} {script} all",
        "notebook": f"{script} notebook {port}",
    }[launcher]
    make_table(1003).assign(y=np.arange(1003.0)).to_parquet(output_directory / "rows.parquet")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    subprocess.run([sys.executable, *command.split()], cwd=output_directory, env=environment, check=True, timeout=400)
    return [torch.load(output_directory / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def ranks(output_directory):
    return launch_workers("torchrun", output_directory)


def assert_equals_one_process(ranks):
    single_process = distributed_worker.make_deterministic_learner(32)
    single_process.fit(2, 0.05)
    for weights, record in (results["joined"] for results in ranks):
        assert_close(weights, distributed_worker.flatten_state(single_process))
        assert record == pytest.approx(list(single_process.recorder.values[-1]), rel=1e-4)


def test_two_processes_step_as_one_on_the_joined_batch(ranks):
    assert_equals_one_process(ranks)


def test_from_a_notebook():
    assert_equals_one_process(launch_workers("notebook", Path.cwd()))


@pytest.mark.parametrize("source", ["frame", "parquet"])
def test_shards_cover_every_row_once(ranks, output_directory, source):
    (first, valid, weights, recorded, single_process), (second, other_valid, other_weights, other_recorded, _) = (
        r[source] for r in ranks
    )
    assert sorted(first + second + valid) == list(range(1003)) and abs(len(first) - len(second)) <= 2
    assert valid == other_valid and torch.equal(weights, other_weights)
    assert recorded == other_recorded == pytest.approx(single_process, rel=1e-5)
    assert sorted(p.name for p in output_directory.glob(f"{source}*")) == [f"{source}0.csv", f"{source}0.safetensors"]


def test_every_architecture_ends_with_the_same_weights(ranks):
    assert [arch for arch in list_archs() if not torch.equal(ranks[0][arch], ranks[1][arch])] == []


def test_different_splits_are_rejected(ranks):
    assert all("different rows, splits or encoders" in results["split_error"] for results in ranks)
