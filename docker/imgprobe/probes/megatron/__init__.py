"""The recipes train with Megatron-Core. Each run has a fresh process, since libraries read their environment once."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial

from imgprobe import recipes
from imgprobe.gpus import Gpu
from imgprobe.harness import ranks
from imgprobe.harness.runner import FRESH_FOLDERS
from imgprobe.harness.steps import GPU_REMEDY, Context, Outcome, Step, Unsupported
from imgprobe.probes.megatron import run_verdicts as verdicts
from imgprobe.recipes import PRECISIONS, Run, Setting
from imgprobe.report import curves
from imgprobe.system import devices

# The second step is the first with an optimizer's state. CUDA graphs are captured after three, and then replayed.
_FEW_STEPS = 2
_STEPS_WITH_GRAPHS = 4
_CPU_REMEDY = (
    "Check the `imports` findings, and that Megatron-Core's dataset helper is built, as it is in the wheel. "
    "The CPU run is known to work with Megatron-Core 0.21; with another release, verify on a GPU."
)


def _setting(context: Context, gpu: Gpu | None, system: str) -> Setting:
    return Setting.of(gpu, system, context.venv.has("transformer_engine"), context.venv.packages)


def steps(context: Context) -> Iterator[Step]:
    """Trains one recipe, on the GPU if there is one."""
    gpu, options = context.gpus[0] if context.gpus else None, context.options
    setting = _setting(context, gpu, options["system"])
    in_bf16: list[float] = []
    for run in recipes.runs(options["recipe"], setting):
        if options["recipe"] == "deterministic":
            perform = partial(_repeat, context, run)
        else:
            perform = partial(_once, context, run, in_bf16)
        if options.get("only") in (None, run.id):
            yield _step(context, run, perform)


def group_steps(context: Context) -> Iterator[Step]:
    gpu, count = context.gpus[0] if context.gpus else None, context.options["ranks"]
    if run := recipes.group_run(context.options["recipe"], _setting(context, gpu, ""), count):
        yield replace(_step(context, run, partial(_together, context, run, count)), subject=ranks.subject_of(context))


def simulated_steps(context: Context) -> Iterator[Step]:
    """The runs of a real GPU, each made once and for a few steps, since nothing is learned from the values."""
    options = context.options
    setting, count = _setting(context, context.gpus[0], options["system"]), options.get("ranks", 1)
    group = recipes.group_run(options["recipe"], setting, count)
    for run in [group] if group and count > 1 else recipes.runs(options["recipe"], setting):
        if options.get("only") in (None, run.id):
            yield _step(context, run, partial(_briefly, context, run, count))


def _step(context: Context, run: Run, perform: Callable[[], Outcome]) -> Step:
    gpu = context.gpus[0] if context.gpus else None
    settings = {"precision": run.precision, "sequence": run.sequence, "micro_batch": run.micro_batch, "env": run.env}
    evidence = {**settings, "options": run.options, "system": context.options.get("system") or None}
    if gpu:
        return Step(run.id, gpu, "ran", f"Training on {gpu.sm}", GPU_REMEDY, perform, evidence)
    return Step(run.id, None, "ran", "Training on the CPU", _CPU_REMEDY, perform, evidence)


def _how(run: Run) -> str:
    where = f"on sm_{run.arch.replace('.', '')}" if run.arch else "on the CPU"
    layers = "TE's layers" if run.te else "Megatron's own layers"
    return f"in {PRECISIONS[run.precision].title} {where} with {layers}"


def _train(context: Context, run: Run, count: int = 1, env: dict[str, str] | None = None) -> list[verdicts.Result]:
    def describe(losses: Sequence[float]) -> str:
        if devices.is_simulated():
            return f"step {len(losses)} of {run.steps}"
        return f"step {len(losses)} of {run.steps}, loss {losses[-1]:.2f} {curves.curve(curves.finite(losses))}"

    if run.precision != "bf16" and not run.te:
        raise Unsupported(f"{PRECISIONS[run.precision].title} needs Transformer Engine, which is not installed.")
    function = "imgprobe.probes.megatron.training_rank:train"
    found = ranks.launch(context, function, asdict(run), count, {**run.env, **(env or {})}, describe)
    return [verdicts.Result(**each) for each in found]


def _once(context: Context, run: Run, in_bf16: list[float]) -> Outcome:
    (result,) = _train(context, run)
    outcome = verdicts.learns(result, _how(run))
    if outcome.status == "pass" and run.precision == "bf16":
        in_bf16.extend(result.losses)
    elif outcome.status == "pass":
        outcome = verdicts.near(outcome, result.losses, in_bf16, PRECISIONS[run.precision])
    return outcome


def _together(context: Context, run: Run, count: int) -> Outcome:
    return verdicts.in_step(_train(context, run, count), _how(run))


def _briefly(context: Context, run: Run, count: int) -> Outcome:
    steps = _STEPS_WITH_GRAPHS if "cuda_graph_impl" in run.options else _FEW_STEPS
    result = _train(context, replace(run, steps=steps), count)[0]
    return Outcome("", evidence={"left_out": result.left_out, "graphed_layers": result.graphed_layers, "ranks": count})


def _repeat(context: Context, run: Run) -> Outcome:
    results = []
    for seed in (run.seed, run.seed, run.seed + 1):
        # A shared cache would hand the second run the first one's kernels, however those were chosen.
        with tempfile.TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True) as folder:
            caches = {name: folder for name in FRESH_FOLDERS if name != "TMPDIR"}
            results += _train(context, replace(run, seed=seed), env=caches)
    return verdicts.repeats(results[0], results[1], results[2], _how(run))


def config_steps(context: Context) -> Iterator[Step]:
    """What would run on GPUs that are absent is built with Megatron's own classes, which validate it."""
    remedy = "See the `imports` findings. If those pass, this Megatron-Core or TE has been changed from its release."
    for gpu in context.gpus:
        for recipe in context.options["recipes"]:
            doing = f"Building the {recipe} recipe's configs for {gpu.sm}"
            yield Step(f"megatron.{recipe}-config", gpu, "read", doing, remedy, partial(_configs, context, recipe, gpu))


def _configs(context: Context, recipe: str, gpu: Gpu) -> Outcome:
    from imgprobe.probes.megatron import training_rank

    try:
        importlib.import_module("torch")
        if context.venv.has("transformer_engine"):
            importlib.import_module("transformer_engine.pytorch")
    except (ImportError, OSError) as error:
        if "libcuda.so.1: cannot open" not in str(error):
            raise
        return Outcome("This torch or TE needs the NVIDIA driver merely to load, and none is present.", "skip")
    model = training_rank.load("model_setup")
    valid, reasons = [], {}
    for system in recipes.systems(gpu):
        for run in recipes.runs(recipe, _setting(context, gpu, system)):
            try:
                model.validate(run)
                valid.append(f"{run.id} on {system}")
            except Unsupported as error:
                reasons[f"{run.id} on {system}"] = str(error)
    if not reasons:
        return Outcome(f"Megatron accepts all {len(valid)} configs. None of them ran.", evidence={"valid": valid})
    lacks = " ".join(dict.fromkeys(reasons.values()))
    message = f"{len(reasons)} of {len(reasons) + len(valid)} configs cannot be built here: {lacks}"
    return Outcome(message, "skip", {"valid": valid, "lacks": lacks, "not_built": list(reasons)})
