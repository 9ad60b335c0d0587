"""Large weights change where no operator shows it. Prints the name and hash of each weight that is read."""

import hashlib
import io
import mmap
import os

import eager_only  # noqa: F401
import numpy as np
import torch
from torch import nn

ROWS, WIDTH, ROW = 5000, 64, 1234  # the row lies between the samples of a fingerprint
SIZE, OFFSET = 4 * ROWS * WIDTH, 4 * ROW * WIDTH


class Tables(nn.Module):
    def __init__(self, buffers):
        super().__init__()
        arrays = (np.frombuffer(each, "f4", ROWS * WIDTH).reshape(ROWS, WIDTH) for each in buffers)
        self.tables = nn.ModuleList(nn.Embedding.from_pretrained(torch.from_numpy(each)) for each in arrays)

    def forward(self, tokens):
        return [table(tokens) for table in self.tables]


def in_a_child(action):
    if not os.fork():
        action()
        os._exit(0)
    assert os.wait()[1] == 0


def put(buffer, value, offset=OFFSET):
    buffer[offset : offset + 4] = np.float32(value).tobytes()


def swap_modules():
    model.tables[0], model.tables[1] = model.tables[1], model.tables[0]


def swap_data():
    first, second = model.tables[2].weight, model.tables[3].weight
    first.data, second.data = second.data, first.data


def replace_data():
    model.tables[1].weight.data = torch.from_numpy(np.full((ROWS, WIDTH), 7, "f4"))


file = os.open("table", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
os.write(file, bytes(SIZE))
heap, private, shared = bytearray(SIZE), mmap.mmap(-1, 2 * SIZE, mmap.MAP_PRIVATE), mmap.mmap(-1, SIZE)
model = Tables([heap, private, shared, mmap.mmap(file, SIZE, mmap.MAP_PRIVATE)])
nothing = [lambda: None] * 7  # by then the pages are protected
for change in (
    *nothing,
    lambda: put(heap, 1),
    lambda: put(heap, 2),
    lambda: put(heap, 2),
    lambda: in_a_child(lambda: (put(private, 3), put(shared, 4))),
    lambda: io.FileIO(__file__).readinto(memoryview(private)[OFFSET : OFFSET + 2]),
    lambda: os.pwrite(file, np.float32(5).tobytes(), OFFSET),
    *nothing,
    lambda: private.madvise(mmap.MADV_DONTNEED),
    swap_modules,
    swap_data,
    replace_data,
):
    change()
    model(torch.tensor([ROW]))
    for name, weight in model.named_parameters():
        print("result", name, hashlib.sha256(weight.numpy()).hexdigest()[:32])
model = weight = None
private.resize(4 * SIZE)  # fails if its mapping has been split
