"""Finds the tensors that a kernel of Triton, inductor or Transformer Engine's router writes. Others stay real."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import native

_NAME = r"%[\w.$-]+"
_GIVES_A_POINTER = re.compile(rf"\s*({_NAME}) = tt\.(addptr|splat|broadcast|expand_dims|bitcast) ({_NAME})")
_ROUTERS = re.compile(r"fused_(topk_with_score_function|score_for_moe_aux_loss)\w*_fwd")


def written_pointers(code: str) -> list[bool] | None:
    """Say of each pointer that a kernel in Triton's IR takes whether it does more with it than load.

    The answer is None if the kernel may write elsewhere too.
    """
    header = re.search(r"tt\.func public .*", code)
    if not header or "tt.int_to_ptr" in code:
        return None
    pointers = re.findall(rf"({_NAME}): !tt\.ptr", header[0])
    # Separate regions may use one name for different pointers.
    roots = {name: {name} for name in pointers}
    written: set[str] = set()
    for line in code[header.end() :].splitlines():
        if derived := _GIVES_A_POINTER.match(line):
            roots.setdefault(derived[1], set()).update(roots.get(derived[3], ()))
        elif "= tt.load " not in line:
            written.update(*(roots.get(name, ()) for name in re.findall(_NAME, line)))
    return [name in written for name in pointers]


def _tensors(arguments: Any) -> Iterator[Any]:
    for each in arguments:
        if isinstance(each, tuple):
            yield from _tensors(each)
        elif hasattr(each, "untyped_storage"):
            yield each
        elif hasattr(getattr(each, "base", None), "untyped_storage"):
            # This is a tensor descriptor, or a tensor that is given another type.
            yield each.base


def _followed(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    native.follow_kernels(1)
    try:
        return launch(*args, **kwargs)
    finally:
        native.follow_kernels(-1)


def watch_triton(module: ModuleType) -> None:
    load = module.CompiledKernel._init_handles

    def load_and_follow(kernel: Any) -> None:
        was_loaded = kernel.module is not None
        load(kernel)
        if not was_loaded and "torch" in sys.modules:
            code = kernel.asm.get("ttir") or kernel.asm.get("ttgir", "")
            kernel.run.launch = functools.partial(_launch, kernel.run.launch, kernel.name, written_pointers(code))

    module.CompiledKernel._init_handles = load_and_follow


def _launch(launch: Callable[..., Any], name: str, is_written: list[bool] | None, *args: Any) -> Any:
    from .values import foreign

    given = written = list(_tensors(args))
    if is_written is None or len(given) < len(is_written):
        result = launch(*args)
    else:
        result = _followed(launch, *args)
        if len(given) == len(is_written):
            written = [tensor for tensor, writes in zip(given, is_written, strict=True) if writes]
    foreign.note_kernel(name, given, written)
    return result


def watch_inductor(module: ModuleType) -> None:
    from .values import foreign

    run = module.CachingAutotuner.run

    @functools.wraps(run)
    def run_and_follow(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = self.inductor_meta.get("kernel_name", "")
        if not name.startswith("triton_"):
            # The program wrote this kernel itself.
            return run(self, *args, **kwargs)
        result = _followed(run, self, *args, **kwargs)
        named = list(zip(self.triton_meta["signature"], args, strict=False))
        updated = _tensors(value for key, value in named if key.startswith("in_out_ptr"))
        replaced = _tensors(value for key, value in named if key.startswith("out_ptr"))
        foreign.note_kernel("", [], list(updated), list(replaced))
        return result

    module.CachingAutotuner.run = run_and_follow


def watch_routers(module: ModuleType) -> None:
    from .values import foreign

    def routing(function: Callable[..., Any]) -> Callable[..., Any]:
        def route(*args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            given = dict(zip(("logits", "topk"), args, strict=False)) | kwargs
            for tensor in _tensors((results[1], *args[2:])):
                foreign.note_routing(tensor, given["logits"].shape[-1], given["topk"])
            return results

        return route

    for name in filter(_ROUTERS.fullmatch, dir(module.tex)):
        setattr(module.tex, name, routing(getattr(module.tex, name)))
