"""A tiny model, called once."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval()
with torch.no_grad():
    print(model(torch.ones(1, 16)).argmax().item())
