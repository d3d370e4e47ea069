import project
from alike import Stock, in_order


def build():
    module = project.classifier()
    loaders = {"train": in_order(project.training_rows()), "validate": project.validation_rows()}
    loaders["test"] = loaders["predict"] = project.test_rows()
    return Stock(module, {"max_epochs": 3}, loaders=loaders)


def load(file):
    tabular, data = project.prepared()
    tabular.model = tabular.prepare_model(data)
    tabular.load_weights(file)
    return tabular.model
