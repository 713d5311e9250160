"""Compares the values of torch's own operator samples on a simulated GPU with the CPU's, and fails below 97%.

Run it in a venv that has torch, numpy and expecttest:

    imgtool run --simulate h100 --venv .venv -- python benchmarks/torch_operators.py
"""

import argparse
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SAMPLES_OF_EACH = 3
LEAST_RIGHT = 0.97


def on_cpu(value):
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def has_fixed_values(operator):
    is_random = "wrapper_set_seed" in getattr(getattr(operator.op, "__code__", None), "co_names", ())
    return not (is_random or operator.has_nondeterministic_output or "empty" in operator.name)


def check(operator):
    for _, sample in zip(range(SAMPLES_OF_EACH), operator.sample_inputs("cuda", torch.float32), strict=False):
        copy = sample.transform(on_cpu)
        results = operator(sample.input, *sample.args, **sample.kwargs)
        if not has_fixed_values(operator):
            continue
        try:
            expected = operator(copy.input, *copy.args, **copy.kwargs)
        except Exception:
            # Only the GPU has this operator, or takes this sample.
            continue
        for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=False):
            if isinstance(result, torch.Tensor) and result.layout == torch.strided:
                torch.testing.assert_close(
                    result.cpu(), wanted.cpu(), rtol=1e-3, atol=1e-3, equal_nan=True, check_dtype=False
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="check only this many operators, the same ones each time")
    count = parser.parse_args().sample
    warnings.simplefilter("ignore")
    operators = [
        each for each in op_db if torch.float32 in each.supported_dtypes("cuda") and "jiterator" not in each.name
    ]
    if count:
        # NVRTC takes seconds to compile each of the special functions.
        quick = [each for each in operators if not each.name.startswith(("special.", "polygamma"))]
        operators = random.Random(0).sample(quick, count)
    right = 0
    for operator in operators:
        try:
            check(operator)
            right += 1
        except Exception as error:
            print(f"{operator.full_name}: {type(error).__name__}: {str(error).splitlines()[0][:120]}", flush=True)
    print(f"{right} of {len(operators)} operators are right.")
    sys.exit(right < LEAST_RIGHT * len(operators))


main()
