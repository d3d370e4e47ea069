"""The callbacks that the tests add to a project's config."""

from alike import Reseeding
from lightning.pytorch import Callback
from tallying import Tallying


class Reseed(Reseeding, Callback):
    pass


class Tally(Tallying, Callback):
    pass
