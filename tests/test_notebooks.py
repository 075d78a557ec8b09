"""The notebooks' examples pass, and the package is what they export."""

import inspect
import json
import linecache
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from fasttab.inference.prediction import Predictor
from fasttab.learner import TabularLearner

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(
    p for p in (ROOT / "nbs").rglob("*.ipynb") if "tutorials" not in p.parts and ".ipynb_checkpoints" not in p.parts
)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: str(p.relative_to(ROOT / "nbs")))
def test_examples(path, monkeypatch):
    main_module = ModuleType("__main__")  # As in Jupyter, so that the notebook's definitions can be pickled
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    for patched_class in TabularLearner, Predictor:  # A notebook's `@patch` must not leak into other tests
        for name, method in vars(patched_class).items():
            if inspect.isfunction(method):
                monkeypatch.setattr(patched_class, name, method)
    cells = json.loads(path.read_text("utf-8"))["cells"]
    for cell in cells:
        if cell["cell_type"] == "code":
            filename, source = f"{path.name}#{cell['id']}", "".join(cell["source"])
            linecache.cache[filename] = len(source), None, source.splitlines(True), filename  # For tracebacks
            exec(compile(source, filename, "exec"), vars(main_module))


def test_package_matches_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "fasttab").mkdir()
    for handwritten in ("__init__.py", "__main__.py", "all.py"):
        shutil.copy(ROOT / "fasttab" / handwritten, tmp_path / "fasttab")
    subprocess.run(
        [sys.executable, "-c", "from nbdev.doclinks import nbdev_export; nbdev_export()"], cwd=tmp_path, check=True
    )

    def modules(root):
        return {
            str(p.relative_to(root)): p.read_text() for p in (root / "fasttab").rglob("*.py") if p.name != "_modidx.py"
        }

    assert modules(tmp_path) == modules(ROOT), "Run `make export`, and commit the result"
