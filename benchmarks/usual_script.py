"""What users write today: a model in fp32, a DataLoader, and pytorch-ood's kNN.

Usage: python usual_script.py BACKBONE POOL BANK.npy BATCH_SIZE
"""

import csv
import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pytorch_ood.detector import KNN

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load(backbone):
    """The model, and its transform."""
    if backbone == "dinov2-small":
        import transformers

        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval().to(DEVICE)
        processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")

        def transform(image):
            return processor(image, return_tensors="pt").pixel_values[0]

        return lambda pixels: model(pixels).pooler_output, transform
    import timm

    model = timm.create_model(backbone, pretrained=True, num_classes=0).eval().to(DEVICE)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.no_grad()
def score(model, transform, paths, bank, batch_size):
    detector = KNN(model, k=10).fit_features(bank, torch.zeros(len(bank), dtype=torch.long))
    loader = torch.utils.data.DataLoader(
        Photos(paths, transform),
        batch_size,
        num_workers=min(16, os.cpu_count()),
        pin_memory=DEVICE.type == "cuda",
    )
    return torch.cat([detector(batch.to(DEVICE, non_blocking=True)) for batch in loader]).tolist()


if __name__ == "__main__":
    backbone, pool, bank, batch_size = sys.argv[1:]
    paths = sorted(Path(pool).rglob("*.jpg"))
    scores = score(*load(backbone), paths, torch.from_numpy(np.load(bank)), int(batch_size))
    with open("usual.csv", "w", newline="") as file:
        csv.writer(file).writerows(zip(paths, scores, strict=True))
