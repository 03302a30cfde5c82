"""Models as users write them."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


class Convolutions(nn.Module):
    def __init__(self, num_classes=3, channels=3):
        super().__init__()
        self.conv = nn.Conv2d(channels, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.drop = nn.Dropout(0.2)
        self.fc = nn.Linear(4 * 4 * 4, num_classes)

    def features(self, x):
        x = functional.max_pool2d(self.norm(self.conv(x)).relu(), 2)
        return x.view(x.size(0), -1)

    def forward(self, x):
        return self.fc(self.drop(self.features(x)))


class MostlyFrozen(nn.Sequential):
    """1.4 MB that never change, and a head."""

    def __init__(self, num_classes=2):
        body = nn.Linear(2, 600), nn.Linear(600, 600), nn.Linear(600, 32)
        super().__init__(nn.Sequential(*body).requires_grad_(False), nn.Linear(32, num_classes))


class FixesTheBatch(Convolutions):
    def forward(self, x):
        return self.fc(self.features(x).view(len(x), -1))


class GivesProbabilities(Convolutions):
    def forward(self, x):
        return super().forward(x).softmax(dim=1)


class GivesLogs(Convolutions):
    def forward(self, x):
        return super().forward(x).log_softmax(dim=1)


class GivesTuple(Convolutions):
    def forward(self, x):
        return self.features(x), super().forward(x)


class GivesDict(Convolutions):
    def forward(self, x):
        return {"other": -super().forward(x), "logits": super().forward(x)}


class GivesObject(Convolutions):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x))


class AlwaysDrops(Convolutions):
    def forward(self, x):
        return self.fc(functional.dropout(self.features(x)))


class Unexportable(Convolutions):
    def forward(self, x):
        return super().forward(x).cummax(dim=1).values


class SharesAndFreezes(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first = nn.Linear(4, 8).requires_grad_(False)
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.b.weight = self.a.weight
        self.last = nn.Linear(8, classes)

    def forward(self, x):
        return self.last(self.b(self.a(self.first(x)).tanh()).tanh())


class Attends(nn.Module):
    def __init__(self, n_classes=5):
        super().__init__()
        self.steps = nn.Conv1d(2, 8, 3)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.memory = nn.LSTM(8, 8, batch_first=True)
        self.last = nn.Linear(8, n_classes)

    def forward(self, x):
        return self.last(self.memory(self.encoder(self.steps(x).transpose(1, 2)))[0][:, -1])


class OneSigmoid(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        return super().forward(x).sigmoid().squeeze()


class MindsTheGaps(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(torch.where(x.isnan(), -9.0, x))


def no_module():
    return "a model"


instance = Convolutions()
