"""The learners that train a mechanism's own sample site with Pyro's SVI."""

from pyro_causalnf.learning.svi.flow import Flow
from pyro_causalnf.learning.svi.loop import minibatches, split_rows, train
from pyro_causalnf.learning.svi.written import HandWritten

__all__ = ["Flow", "HandWritten", "minibatches", "split_rows", "train"]
