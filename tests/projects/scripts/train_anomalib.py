import lightning.pytorch as pl
import torch
from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Fastflow, Padim
from anomalib.pre_processing import PreProcessor
from torchvision.transforms.v2 import Resize

pl.seed_everything(0)
folders = {"normal_dir": "good", "normal_test_dir": "good_test", "abnormal_dir": "flawed", "mask_dir": "masks"}
results = []
for kind, arguments, batch_size in ((Fastflow, {"flow_steps": 2}, 3), (Padim, {"n_features": 8}, 1)):
    model = kind("resnet18", pre_trained=False, pre_processor=PreProcessor(Resize([32, 32])), **arguments)
    data = Folder("parts", root="data", train_batch_size=batch_size, eval_batch_size=4, num_workers=0, **folders)
    engine = Engine(max_epochs=3)
    engine.fit(model, datamodule=data)
    scores = engine.test(model, datamodule=data)
    maps = [batch.anomaly_map for batch in engine.predict(model, datamodule=data)]
    results.append({"weights": model.state_dict(), "scores": scores, "maps": maps})
torch.save(results, "result.pt")
