import torch
from alike import SeededItems, in_order
from lightly.data import LightlyDataset
from lightly.embedding import SelfSupervisedEmbedding
from lightly.loss import NTXentLoss
from lightly.models import ResNetGenerator
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from torch import nn
from torch.utils.data import DataLoader


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = ResNetGenerator("resnet-9", width=0.125, num_classes=16)
        self.projection_head = SimCLRProjectionHead(16, 16, 8)

    def forward(self, one, other):
        return self.projection_head(self.backbone(one)), self.projection_head(self.backbone(other))


def embedding(fixed=False):
    model = TwoViews()
    criterion = NTXentLoss(memory_bank_size=(32, 8))
    views = LightlyDataset("data/train", transform=SimCLRTransform(input_size=32))
    loader = in_order(DataLoader(SeededItems(views), 8)) if fixed else DataLoader(views, 8, shuffle=True)
    return SelfSupervisedEmbedding(model, criterion, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), loader)
