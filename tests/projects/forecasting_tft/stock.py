import project
from alike import Stock, in_order
from pytorch_forecasting import TemporalFusionTransformer
from pytorch_forecasting.models.base._base_model import PredictCallback


def build():
    module = project.transformer()
    loaders = {method: project.last_windows() for method in ("validate", "test", "predict")}
    loaders["train"] = in_order(project.training_windows())
    return Stock(module, {"max_epochs": 3, "gradient_clip_val": 0.1}, loaders=loaders, callbacks=[PredictCallback()])


def load(file):
    return TemporalFusionTransformer.load_from_checkpoint(file)
