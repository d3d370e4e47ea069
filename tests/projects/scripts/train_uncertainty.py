import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_uncertainty import TUTrainer
from torch_uncertainty.methods import SWAG
from torch_uncertainty.routines import ClassificationRoutine
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, RandomHorizontalFlip, ToTensor

pl.seed_everything(0)
training = DataLoader(ImageFolder("data/train", Compose([RandomHorizontalFlip(), ToTensor()])), 8, shuffle=True)
validation = DataLoader(ImageFolder("data/validation", ToTensor()), 8)
layers = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 8))
model = SWAG(layers, cycle_start=0, cycle_length=1, num_estimators=2)
routine = ClassificationRoutine(
    model,
    num_classes=8,
    loss=nn.CrossEntropyLoss(),
    is_ensemble=True,
    optim_recipe=torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
)
trainer = TUTrainer(max_epochs=5)
trainer.fit(routine, training, validation)
torch.save({"weights": routine.state_dict(), "scores": trainer.test(routine, validation)}, "result.pt")
