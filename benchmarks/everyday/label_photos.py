"""label_photos.py PHOTOS: a timm classifier over the folder photos/."""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.no_grad():
    for path in sorted(Path("photos").iterdir())[: int(sys.argv[1])]:
        logits = model(transform(Image.open(path).convert("RGB"))[None])
        print(path.name, logits.argmax().item())
