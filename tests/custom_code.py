"""A user's own classes. Files in `stored_by_fastai/` refer to them by name, so they are never renamed."""

from fastai.tabular.all import Callback, TabularProc


class CentreColumn(TabularProc):
    """Applying this zero times or twice gives a wrong result."""

    def setups(self, to):
        self.mean = float(to.items["z"].mean())

    def encodes(self, to):
        to["z"] = to.items["z"] - self.mean


class CountEpochs(Callback):
    epoch_count = 0

    def after_train(self):
        self.epoch_count += 1
