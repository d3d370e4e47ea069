"""A Hydra application over the stock Trainer, for `--multirun`."""

import hydra
import lightning as L
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint

ConfigStore.instance().store("config", {"model": {"_target_": "trial.Digits", "lr": 0.01, "hidden": 64}, "epochs": 3})


@hydra.main(version_base="1.3", config_name="config")
def main(config):
    L.seed_everything(0)
    best = ModelCheckpoint(monitor="val_loss")
    folder = HydraConfig.get().runtime.output_dir
    trainer = L.Trainer(max_epochs=config.epochs, accelerator="cpu", callbacks=[best], default_root_dir=folder)
    trainer.fit(hydra.utils.instantiate(config.model))
    return float(best.best_model_score)


if __name__ == "__main__":
    main()
