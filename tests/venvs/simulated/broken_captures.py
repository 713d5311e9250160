"""Makes one healthy capture with a side stream, then three that a real GPU refuses, and prints each one's error."""

import torch

x = torch.ones(64, 64, device="cuda")
side = torch.cuda.Stream()


def unjoined():
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return x * 2


def joined():
    unjoined()
    torch.cuda.current_stream().wait_stream(side)


def isolation():
    torch.cuda.current_stream().wait_stream(side)


def cold():
    return x @ x


for work in (joined, unjoined, isolation, cold):
    try:
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(torch.cuda.CUDAGraph()):
            work()
        print(work.__name__, "ok")
    except RuntimeError as error:
        print(work.__name__, str(error.__context__ or error).splitlines()[0])
