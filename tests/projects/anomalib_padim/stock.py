from alike import Stock, unshuffle
from anomalib.data import Folder
from anomalib.models import Padim
from anomalib.pre_processing import PreProcessor
from torchvision.transforms.v2 import Resize


def build():
    module = Padim("resnet18", pre_trained=False, n_features=8, pre_processor=PreProcessor(Resize([32, 32])))
    folders = {"normal_dir": "good", "normal_test_dir": "good_test", "abnormal_dir": "flawed", "mask_dir": "masks"}
    data = Folder("parts", root="data", train_batch_size=1, eval_batch_size=4, num_workers=0, seed=0, **folders)
    return Stock(module, {"max_epochs": 1, "num_sanity_val_steps": 0}, data=unshuffle(data))


def load(file):
    return Padim.load_from_checkpoint(file)
