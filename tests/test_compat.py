"""Each private API that `compat/` and `backends/` use still exists, and no other module uses one."""

import ast
import configparser
import inspect
import re
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import fastai.tabular.all as stock
import pytest
import torch
from fastprogress.fastprogress import ProgressBar
from packaging.requirements import Requirement
from torchmetrics import MeanAbsoluteError

import fasttab
from fasttab.backends.cpu import HAS_ONEDNN
from fasttab.backends.cuda_graphs import get_pool_exit
from fasttab.compat.learner import convert_schedule_to_floats

PACKAGE = Path(fasttab.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("[!_]*.py")}
ADAPTERS = {path for path in TREES if path.parts[0] in ("compat", "backends")}

# The name of each private method that is overridden or called, and its parameters after `self`.
METHODS = {
    "Learner._do_fit": "",
    "Learner._do_epoch_train": "",
    "Learner._do_epoch_validate": "ds_idx dl",
    "Learner._set_device": "b",
    "Learner._split": "b",
    "Learner._do_one_batch": "",
    "Learner._backward": "",
    "Learner._step": "",
    "Learner._do_grad_opt": "",
    "Learner._end_cleanup": "",
    "ProgressCallback._write_stats": "log",
    "TfmdDL._pre_show_batch": "b max_n",
}
# For each owner, a function that returns it, and the private or undocumented attributes that are used.
ATTRIBUTES = {
    "fastai.callback.core": (lambda: import_module("fastai.callback.core"), "_inner_loop"),
    "TrackerCallback": (lambda: stock.TrackerCallback, "_only_train_loop"),
    "TabularPandas": (lambda: stock.TabularPandas, "_dl_type _dbunch_type"),
    "TfmdDL": (lambda: stock.TfmdDL, "_methods"),
    "ProgressBar": (lambda: start_progress_bar(), "first_its last_v wait_for total"),
    "torchmetrics.Metric": (MeanAbsoluteError, "_to_sync"),
    "torch": (
        lambda: torch,
        "_foreach_add_ _foreach_copy_ _foreach_lerp_ _foreach_mul_ _fused_adam_ _fused_adamw_ "
        "_C._are_functorch_transforms_active cpu._is_avx512_bf16_supported "
        "ops.aten.tanh_backward ops.aten.hardtanh_backward.grad_input "
        "ops.mkldnn._linear_pointwise",
    ),
    "Tensor": (lambda: torch.zeros(1), "_version _backward_hooks _post_accumulate_grad_hooks"),
    "Module": (torch.nn.Module, "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks"),
    "torch.nn.modules.module": (
        lambda: torch.nn.modules.module,
        "_global_forward_pre_hooks _global_forward_hooks _global_backward_pre_hooks _global_backward_hooks",
    ),
}
POOL_EXIT_NAMES = ["_C._cuda_endAllocateToPool", "_C._cuda_endAllocateCurrentStreamToPool"]


def start_progress_bar():
    bar = ProgressBar(range(3), display=False)
    bar.update(0)
    return bar


@pytest.mark.parametrize("name", METHODS)
def test_private_method_keeps_its_signature(name):
    assert list(inspect.signature(attrgetter(name)(stock)).parameters)[1:] == METHODS[name].split()


@pytest.mark.parametrize(
    ("owner", "name"), [(owner, name) for owner, (_, names) in ATTRIBUTES.items() for name in names.split()]
)
def test_private_attribute_exists(owner, name):
    if "mkldnn" in name and not HAS_ONEDNN:
        pytest.skip("this build of torch has no oneDNN")
    attrgetter(name)(ATTRIBUTES[owner][0]())  # Raises an AttributeError that names it


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this build of torch has no CUDA")
def test_cuda_end_allocate_to_pool_exists():
    assert f"_C.{get_pool_exit().__name__}" in POOL_EXIT_NAMES


def test_combine_scheds_closure_keeps_pcts_and_scheds():
    combined = stock.combined_cos(0.25, 1.0, 2.0, 0.0)
    assert convert_schedule_to_floats(combined) is not combined


def list_private_names(paths, defined):
    """The names with one leading underscore that these modules define, or else that they use."""
    names = set()
    for node in (node for path in paths for node in ast.walk(TREES[path])):
        if isinstance(node, ast.Attribute) and (not defined or isinstance(node.ctx, ast.Store)):
            names.add(node.attr)
        elif isinstance(node, ast.FunctionDef) or defined and isinstance(node, ast.ClassDef):
            names |= {node.name} if defined else set()
        elif isinstance(node, ast.Name) and defined and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias) and not defined:
            names.add(node.name)
    return {name for name in names if re.fullmatch(r"_[^_]\w*", name)}


def test_only_adapters_use_private_apis():
    others = TREES.keys() - ADAPTERS
    defined = list_private_names(others, defined=True) | {"_replace", "_fields"}  # Public in named tuples
    assert list_private_names(others, defined=False) <= defined
    assert not [path for path in others if "torch.ops" in ast.unparse(TREES[path])]


def test_only_adapters_override_private_methods():
    overrides = []
    for path in TREES.keys() - ADAPTERS:
        module = import_module(".".join(["fasttab", *path.with_suffix("").parts]))
        for node in (node for node in TREES[path].body if isinstance(node, ast.ClassDef)):
            bases = [base for base in getattr(module, node.name).__mro__ if not base.__module__.startswith("fasttab")]
            names = [f.name for f in node.body if isinstance(f, ast.FunctionDef) and re.match(r"_[^_]", f.name)]
            overrides += [f"{node.name}.{name}" for name in names if any(name in vars(base) for base in bases)]
    assert overrides == []


def test_every_private_api_of_the_adapters_is_listed():
    listed = set(
        re.split(r"[ .]", " ".join([*METHODS, *POOL_EXIT_NAMES, *(names for _, names in ATTRIBUTES.values())]))
    )
    assert list_private_names(ADAPTERS, defined=False) - list_private_names(ADAPTERS, defined=True) <= listed


def test_every_imported_package_is_declared_with_a_lower_bound():
    settings = configparser.ConfigParser()
    settings.read(PACKAGE.parent / "settings.ini")
    requirements = [Requirement(text) for text in settings["DEFAULT"]["requirements"].split()]
    assert all(any(s.operator == ">=" for s in requirement.specifier) for requirement in requirements)
    modules = set()
    for node in (node for tree in TREES.values() for node in tree.body):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.partition(".")[0])
    imported = {module.replace("sklearn", "scikit-learn") for module in modules - {*sys.stdlib_module_names, "fasttab"}}
    assert imported == {requirement.name for requirement in requirements}
