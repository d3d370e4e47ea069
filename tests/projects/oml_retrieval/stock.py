import project
from alike import Stock
from torch.utils.data import DataLoader


def build():
    module, gallery = project.extractor_module(), DataLoader(project.gallery(), 10)
    loaders = {"train": project.fixed_batches(), "validate": gallery, "predict": gallery}
    return Stock(
        module, {"max_epochs": 3, "num_sanity_val_steps": 0}, loaders=loaders, callbacks=[project.retrieval_metrics()]
    )


def load(file):
    return project.extractor_module(weights=file)
