"""Appended to torch's Adam inside an image, after a line that sets FAULTS. Most of them strike at the seventh step."""

import ctypes
import itertools
import os
import signal
import sys
import time

import torch


def nan(weight):
    weight.fill_(float("nan"))


def noise(weight):
    weight.add_(int.from_bytes(os.urandom(4)) / 2**32 * 1e-3)


def segfault(weight):
    ctypes.string_at(0)


def hang(weight):
    while True:
        time.sleep(0.2)
        # See hurried_clock.py. The parent is the process that watches the ranks.
        with open(f"/tmp/minutes-ahead-{os.getppid()}", "a") as file:
            file.write(".")


def rank_1_dies(weight):
    if torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def _install(fault, adam):
    real_step, real_sum, steps = adam.step, torch.distributed.all_reduce, itertools.count(1)

    def step(self, *args, **options):
        if fault != "no_learning":
            real_step(self, *args, **options)
            if next(steps) == 7:
                globals()[fault](self.param_groups[0]["params"][0].data)

    def wrong_sum(values):
        real_sum(values)
        values[-1] += 1

    if fault == "wrong_sum":
        torch.distributed.all_reduce = wrong_sum
    else:
        adam.step = step


for _run, _fault in globals()["FAULTS"].items():
    if '"place"' in sys.argv[-1] and f'{_run}"' in sys.argv[-1]:
        _install(_fault, globals()["Adam"])
