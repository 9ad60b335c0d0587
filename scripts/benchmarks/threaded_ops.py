"""Prints the time of a small addition, with so many threads in torch's pool or of the program's own."""

import sys
import threading
import time

import torch

OPERATORS = 640
kind, count = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(count if kind == "pool" else 1)
torch.ones(1 << 21).exp()  # starts the pool
x = torch.ones(64)
workers = count - 1 if kind == "own" else 0
barrier = threading.Barrier(workers + 1)


def work() -> float:
    x + x
    barrier.wait()
    start = time.perf_counter()
    for _ in range(OPERATORS // (workers + 1)):
        x + x
    barrier.wait()
    return time.perf_counter() - start


for _ in range(workers):
    threading.Thread(target=work).start()
print(work() / OPERATORS)
