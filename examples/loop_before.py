"""One training loop, in loop_before.py as plain PyTorch and in loop_after.py on instep's engine."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
inputs = inputs.float() / 16
device = torch.device("cpu")


def loss(model, rows):
    return F.cross_entropy(model(inputs[rows].to(device)), labels[rows].to(device), reduction="sum")


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(5):
    for rows in torch.randperm(len(inputs)).split(64):
        optimizer.zero_grad()
        (loss(model, rows) / len(rows)).backward()
        optimizer.step()

guesses = model(inputs.to(device)).argmax(1).cpu()
print(f"accuracy {(guesses == labels).float().mean():.3f}")
