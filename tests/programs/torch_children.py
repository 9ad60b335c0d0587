"""A model in the parent, fed by a data loader's workers, and others in a forked pool and a spawned child."""

import sys

import torch


def work(scale):
    torch.manual_seed(0)
    return (torch.nn.Linear(8, 8)(torch.ones(2, 8)) * scale).sum().item()


def report(scale):
    print("result", work(scale), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    for batch in torch.utils.data.DataLoader(torch.randn(4, 3), batch_size=2, num_workers=1):
        print("result", model(batch).sum().item(), flush=True)
    with torch.multiprocessing.get_context("fork").Pool(1) as pool:
        print("result", pool.apply(work, [2]), flush=True)
    child = torch.multiprocessing.get_context("spawn").Process(target=report, args=[float(sys.argv[1])])
    child.start()
    child.join()
