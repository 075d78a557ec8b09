"""The README's example and the main job, which `make installed` runs on a wheel in an empty environment."""

import re
import sys
from importlib import metadata
from pathlib import Path

from sklearn.datasets import load_wine

import fasttab
from fasttab.all import CategoryBlock, TabularDataLoaders, load_learner, tabular_learner

package = Path(fasttab.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()

exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], {})

df = load_wine(as_frame=True).frame
dls = TabularDataLoaders.from_df(df, y_names="target", y_block=CategoryBlock, seed=0)
learn = tabular_learner(dls, arch="pack", seed=0)
learn.lr_find(show_plot=False)
learn.fit_auto()
for name in ("model.pkl", "model.safetensors"):
    learn.export(name)
    assert (load_learner(name).predict_df(df).target == df.target).mean() > 0.9
print(f"\nThe installed wheel works with fastai {metadata.version('fastai')} and torch {metadata.version('torch')}.")
