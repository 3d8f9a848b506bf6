"""`frappe_deepfm` in plain PyTorch, for `deepfm_epoch.py`.

For each line on standard input it trains an epoch on the rows in the given file, which are in
memory, and prints its seconds and last loss.
"""

import sys
import time

import numpy as np
import torch
from torch import nn

SIZES = [957, 4082, 7, 7, 2, 3, 2, 9, 80, 233]
DIM, WIDTH, DROPOUT, BATCH, L2 = 10, 400, 0.2, 4096, 0.05


class DeepFM(nn.Module):
    def __init__(self):
        super().__init__()
        self.vectors, self.weights = (nn.Embedding(sum(SIZES), dim) for dim in (DIM, 1))
        for table in self.vectors, self.weights:
            nn.init.uniform_(table.weight, -1.7e-4, 1.7e-4)
        layers = []
        for num_in in len(SIZES) * DIM, WIDTH, WIDTH:
            layers += nn.Linear(num_in, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)
            layers += nn.ReLU(), nn.Dropout(DROPOUT)
        self.deep = nn.Sequential(*layers, nn.Linear(WIDTH, 1))

    def forward(self, ids):
        fields = self.vectors(ids)
        pairs = 0.5 * (fields.sum(1) ** 2 - (fields**2).sum(1)).sum(1)
        return self.weights(ids).sum((1, 2)) + pairs + self.deep(fields.flatten(1))[:, 0]


def main():
    rows = torch.from_numpy(np.load(sys.argv[1]))
    labels, ids = rows[:, 0].float(), rows[:, 1:] + torch.tensor([0, *SIZES[:-1]]).cumsum(0)
    model = DeepFM()
    tables = {"params": [model.vectors.weight, model.weights.weight], "weight_decay": L2}
    optimizer = torch.optim.Adam([tables, {"params": model.deep.parameters()}], 1e-3, fused=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for batch in torch.randperm(len(rows)).split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        print(time.perf_counter() - start, loss.item(), flush=True)


if __name__ == "__main__":
    main()
