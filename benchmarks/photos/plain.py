"""What one would write without distcl: `plain.py learn FOLDER MODEL`, then `plain.py label FOLDER MODEL`."""

import os
import pickle
import sys
from pathlib import Path

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

if __name__ == "__main__":
    verb, folder, path = sys.argv[1:]
    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224, num_classes=0).eval()
    preprocessing = timm.data.resolve_model_data_config(network, {"input_size": (3, 224, 224)})
    images = ImageFolder(folder, timm.data.create_transform(**preprocessing))
    with torch.inference_mode():
        batches = DataLoader(images, batch_size=32, num_workers=os.cpu_count())
        features = torch.cat([network(batch) for batch, _ in batches]).numpy()
    if verb == "learn":
        Path(path).write_bytes(pickle.dumps(LogisticRegression(max_iter=300).fit(features, images.targets)))
    else:
        print(*pickle.loads(Path(path).read_bytes()).predict(features), sep="\n")
