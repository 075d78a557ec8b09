"""Everything in `fastai.tabular.all`, with fasttab's names on top."""

from fastai.tabular.all import *

from .archs.registry import list_archs, register_arch
from .compat.optimizers import OptimWrapper
from .columns.dates import add_datepart
from .columns.type_inference import cont_cat_split
from .targets.counts import CountBlock, TweedieBlock
from .targets.ordinal import OrdinalBlock
from .targets.regression import MixtureBlock
from .targets.survival import SurvivalBlock
from .data.batch_loader import TabDataLoader
from .data.loader_factories import TabularDataLoaders
from .preprocessing.procs import Categorify, FillMissing, Normalize
from .preprocessing.ids import EncodeIds
from .preprocessing.text import EncodeText
from .data.table import TabularPandas
from .layers.embeddings import FlatEmbedding, Sizes
from .models.network import Backbone
from .models.recipe import Factors, Recipe
from .learner import TabularLearner, load_learner, tabular_learner
from .targets.mixture import Mixture
from .training.averaging import AverageWeights
from .training.callbacks import CSVLogger, EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from .training.graphs import capturable
from .training.losses import CombinedLoss
from .training.metrics import for_target, mean_metric
from .training.muon import Muon
from .training.optim import FusedAdam
from .workflows.compare import compare_archs, plot_leaderboard
from .workflows.estimators import FastTabClassifier, FastTabRegressor
from .workflows.plots import ClassificationInterpretation
