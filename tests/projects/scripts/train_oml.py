import pytorch_lightning.loggers

# A stub. oml.lightning imports this logger, which Lightning no longer has, so it fails under the stock Trainer too.
pytorch_lightning.loggers.NeptuneLogger = type("NeptuneLogger", (), {})

from oml.lightning.pipelines.train import extractor_training_pipeline  # noqa: E402

resnet = {"arch": "resnet18", "weights": None, "gem_p": None, "remove_fc": True, "normalise_features": True}
miner = {"name": "all_triplets", "args": {}}
extractor_training_pipeline(
    {
        "seed": 0,
        "accelerator": "cpu",
        "dataset_root": "data",
        "dataframe_name": "photos.csv",
        "transforms_train": {"name": "augs_torch", "args": {"im_size": 32}},
        "transforms_val": {"name": "norm_resize_torch", "args": {"im_size": 32}},
        "sampler": {"name": "balance", "args": {"n_labels": 2, "n_instances": 3}},
        "bs_val": 10,
        "num_workers": 0,
        "extractor": {"name": "resnet", "args": resnet},
        "criterion": {"name": "triplet_with_miner", "args": {"margin": 0.2, "need_logs": True, "miner": miner}},
        "optimizer": {"name": "sgd", "args": {"lr": 0.01, "momentum": 0.9}},
        "metric_args": {"cmc_top_k": [1], "verbose": False},
        "metric_for_checkpointing": "OVERALL/cmc/1",
        "max_epochs": 3,
        "valid_period": 1,
    }
)
