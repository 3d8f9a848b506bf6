"""A plain PyTorch step of HSTU at MovieLens 1M's settings, for `hstu_step.py`.

It pads every sequence to the window, and gathers 128 negatives for each position that has a target.
For each line on standard input it takes a step on the next batch, and prints its seconds and loss.
"""

import sys
import time

import numpy as np
import torch
from torch.nn import functional

DIM, BLOCKS, NEGATIVES, DROPOUT, TEMPERATURE = 50, 2, 128, 0.2, 0.05


class Block(torch.nn.Module):
    def __init__(self, length):
        super().__init__()
        self.uvqk = torch.nn.Parameter(0.02 * torch.randn(DIM, 4 * DIM))
        self.distance_bias = torch.nn.Parameter(0.02 * torch.randn(length))
        self.output = torch.nn.Linear(DIM, DIM)

    def forward(self, x):
        places = torch.arange(x.shape[1])
        distances = places[:, None] - places
        u, v, q, k = functional.silu(functional.layer_norm(x, [DIM]) @ self.uvqk).split(DIM, dim=2)
        scores = q @ k.transpose(1, 2) + self.distance_bias[distances.abs()]
        attended = (functional.silu(scores) / len(places) * (distances >= 0)) @ v
        gated = u * functional.layer_norm(attended, [DIM])
        return x + self.output(functional.dropout(gated, DROPOUT))


class HSTU(torch.nn.Module):
    def __init__(self, num_items, length):
        super().__init__()
        self.items = torch.nn.Embedding(num_items + 1, DIM)
        torch.nn.init.normal_(self.items.weight, std=0.02)
        self.positions = torch.nn.Parameter(0.1 * torch.randn(length, DIM))
        self.blocks = torch.nn.ModuleList(Block(length) for _ in range(BLOCKS))

    def forward(self, ids):
        """Returns the loss of `[batch, length + 1]` ids, which are padded with 0."""
        has_target = ids[:, 1:] > 0
        x = functional.dropout(self.items(ids[:, :-1]) * DIM**0.5 + self.positions, DROPOUT)
        for block in self.blocks:
            x = block(x * has_target[..., None])
        queries, targets = functional.normalize(x[has_target]), ids[:, 1:][has_target]
        drawn = torch.randint(1, self.items.num_embeddings, (len(targets), NEGATIVES))
        positives = (queries * functional.normalize(self.items(targets))).sum(1, keepdim=True)
        negatives = torch.einsum(
            "qd,qnd->qn", queries, functional.normalize(self.items(drawn), dim=2)
        )
        logits = torch.cat([positives, negatives.masked_fill(drawn == targets[:, None], -1e4)], 1)
        return -functional.log_softmax(logits / TEMPERATURE, 1)[:, 0].mean()


if __name__ == "__main__":
    batches = torch.from_numpy(np.load(sys.argv[1]))
    model = HSTU(int(batches.max()), batches.shape[2] - 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, (0.9, 0.98))
    for _, batch in zip(sys.stdin, batches, strict=False):
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        print(time.perf_counter() - start, loss.item(), flush=True)
