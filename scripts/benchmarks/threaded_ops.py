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
times: list[float] = []
barrier = threading.Barrier(workers + 1, action=lambda: times.append(time.perf_counter()))


def work() -> None:
    x + x
    barrier.wait()
    for _ in range(OPERATORS // (workers + 1)):
        x + x
    barrier.wait()


for _ in range(workers):
    threading.Thread(target=work).start()
work()
print((times[1] - times[0]) / OPERATORS)
