"""Classify scikit-learn's handwritten digits. The result does not depend on the number of processes.

python examples/digits.py --out runs/digits-1 --processes 1
python examples/digits.py --out runs/digits-3 --processes 3
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch import nn

import instep

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="runs/digits")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--processes", type=int)
arguments = parser.parse_args()


class Digits(torch.utils.data.Dataset):
    def __init__(self, images, labels, noise=0.0):
        self.images, self.labels, self.noise = images, labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        return image + self.noise * torch.randn_like(image), self.labels[index]  # seeded by (seed, epoch, index)


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.GELU(), nn.AvgPool2d(2)


def loss(model, batch):
    images, labels = batch
    logits = model(images)
    guesses = logits.argmax(1)
    losses = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": losses, "accuracy": guesses == labels, "outputs": (guesses, labels)}


digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0

torch.manual_seed(0)
model = instep.SyncBatchNorm.convert(nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(128, 10)))

fitted = instep.fit(
    model,
    Digits(images[~held_out], labels[~held_out], noise=0.1),
    loss,
    out=arguments.out,
    optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
    schedule_every="epoch",
    epochs=arguments.epochs,
    batch_size=64,
    eval_data=Digits(images[held_out], labels[held_out]),
    metrics=lambda guesses, labels: {"f1": f1_score(labels, guesses, average="macro")},
    processes=arguments.processes,
)
last = fitted.history[-1]
print(f"held-out loss {last['eval_loss']:.6f}, accuracy {last['eval_accuracy']:.4f}, F1 {last['eval_f1']:.4f}")
