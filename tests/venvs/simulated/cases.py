"""Runs many cases in one simulated process, and checks whether each read a made-up value."""

import contextlib
import ctypes
import sys
import traceback

import torch

_cases = []


def real(case):
    _cases.append((case, False))


def made_up(case):
    _cases.append((case, True))


def randn(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def assert_plausible(tensor):
    assert torch.isfinite(tensor).all()
    assert not tensor.isnan().any()
    assert not tensor.isinf().any()
    assert (tensor != 0).all()
    assert tensor.count_nonzero() == tensor.numel()
    assert tensor.norm() > 0
    assert len(set(tensor.flatten()[:64].tolist())) > min(8, tensor.numel() - 1)


@contextlib.contextmanager
def reads_of_made_up_values():
    reads = []
    watcher = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(lambda kind, _: reads.append(kind))
    ctypes.CDLL(None).imgtool_set_doubt_watcher(watcher)
    try:
        yield reads
    finally:
        ctypes.CDLL(None).imgtool_set_doubt_watcher(None)


def run_all():
    failed = False
    for case, reads_made_up_values in _cases:
        try:
            with reads_of_made_up_values() as reads:
                case()
            assert bool(reads) == reads_made_up_values, f"{case.__name__} read {reads}"
        except Exception:
            failed = True
            traceback.print_exc()
    sys.exit(failed)
