"""Fast, safe tabular deep learning for fastai."""

from .utils.version import __version__  # noqa: F401

# These attach their methods to `TabularLearner`, so that a learner has them however it was made or loaded.
from .workflows import (  # noqa: F401
    auto, description, distributed_context, drift, embed, ensembling, explain, feature_plots, folds, intervals,
    onnx_export, plots, pretrain, scoring, survival_curves, tune,
)
