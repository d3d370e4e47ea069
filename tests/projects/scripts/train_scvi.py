import scvi
import torch

scvi.settings.seed = 0
cells = scvi.data.synthetic_iid(batch_size=20, n_genes=20)
scvi.model.SCVI.setup_anndata(cells, batch_key="batch", labels_key="labels")
model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4)
model.train(max_epochs=3, batch_size=8, train_size=0.8, early_stopping=True)
labelled = scvi.model.SCANVI.from_scvi_model(model, unlabeled_category="label_0")
labelled.train(max_epochs=3, batch_size=9, train_size=0.8, n_samples_per_label=4, check_val_every_n_epoch=1)
labelled.save("saved", overwrite=True)

results = []
for number, each in enumerate((model, labelled)):
    for name, curve in each.history.items():
        curve.to_csv(f"history-{number}-{name}.csv")
    results.append({"weights": each.module.state_dict(), "latent": torch.tensor(each.get_latent_representation())})
torch.save(results, "result.pt")
