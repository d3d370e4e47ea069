from lightly.data import LightlyDataset
from torchvision.transforms import ToTensor


def photos(split):
    return LightlyDataset(f"data/{split}", transform=ToTensor())
