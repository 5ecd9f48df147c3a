"""A silent training loop is fed by DataLoader workers that take half a second per sample."""

import time

import torch

torch.set_num_threads(1)


class Cold(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, i):
        time.sleep(0.5)
        return torch.randn(8)


model = torch.nn.Linear(8, 1)
print("epoch 0", flush=True)
for batch in torch.utils.data.DataLoader(Cold(), batch_size=6, num_workers=2):
    model(batch).sum().backward()
