"""Runs healthy training jobs on a simulated H100 and B300, and prints each verdict, time and peak host memory.

usage: tools/dev python benchmarks/jobs.py FOLDER --megatron CHECKOUT [--keep] [--only JOB...] [--gpu GPU...]

The jobs' scripts and pinned packages are in jobs/. Each job runs with no network, so this needs `unshare`. FOLDER gets
the venvs, about 14 GB, and each run's log and result. A run of a few jobs keeps the other jobs' results in the table.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

SCRIPTS = Path(__file__).absolute().with_suffix("")
STACK = SCRIPTS.parents[1] / "docker/stacks/megatron/requirements.txt"
GPUS = ("h100", "b300")
SITE = "lib/python3.13/site-packages"
# A cluster with no internet access sets these, whether or not its GPUs are real.
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1"}
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
os.execv(sys.argv[1], sys.argv[1:])
"""
PRETRAIN_GPT = """{megatron}/pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer --vocab-size 32000
    --num-layers 2 --hidden-size 1024 --num-attention-heads 8 --seq-length 4096 --max-position-embeddings 4096
    --micro-batch-size 1 --global-batch-size 2 --train-iters 3 --lr 1e-4 --bf16 --log-interval 1 --eval-iters 1
    --eval-interval 100 --num-workers 0 --no-gradient-accumulation-fusion"""
# Megatron-LM demands this for tensor parallelism on Hopper.
ONE_CONNECTION = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
MOE = "--num-experts 8 --moe-router-topk 2 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --swiglu"


@dataclass
class Job:
    name: str
    title: str
    command: str
    venv: str = "training"
    gpus: int | None = 1
    steps: int | None = None
    flags: tuple = ()
    variables: dict = field(default_factory=dict)


def torchrun(ranks):
    return f"torchrun --nproc-per-node {ranks} --master-addr 127.0.0.1"


JOBS = [
    Job(
        "megatron-dense",
        "Megatron-LM, dense, with a checkpoint",
        f"{torchrun(1)} {PRETRAIN_GPT} --save saved --save-interval 100",
        "megatron",
    ),
    Job(
        "megatron-parallel",
        "Megatron-LM, TP2 PP2",
        f"{torchrun(4)} {PRETRAIN_GPT} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2",
        "megatron",
        gpus=4,
        variables=ONE_CONNECTION,
    ),
    Job(
        "megatron-moe",
        "Megatron-LM, MoE with FP8",
        f"{torchrun(1)} {PRETRAIN_GPT} {MOE} --disable-bias-linear --fp8-format hybrid --moe-router-dtype fp32",
        "megatron",
    ),
    Job(
        "torchtitan",
        "torchtitan, Llama 3 debug model",
        f"{torchrun(1)} {{scripts}}/titan_llama.py --module titan_llama --config debug_model",
        "torchtitan",
        steps=3,
    ),
    Job("trl-lora", "TRL, LoRA", "python {scripts}/trl_training.py lora"),
    Job("trl-qlora", "TRL, QLoRA with a paged 8-bit optimizer", "python {scripts}/trl_training.py qlora"),
    Job("trl-grpo", "TRL, GRPO", "python {scripts}/trl_training.py grpo"),
    Job("zero-2", "DeepSpeed ZeRO-2, FusedAdam", "deepspeed {scripts}/deepspeed_zero.py 2", gpus=2),
    Job("zero-3", "DeepSpeed ZeRO-3, FusedAdam", "deepspeed {scripts}/deepspeed_zero.py 3", gpus=2),
    Job("lightning", "Lightning, DDP", "python {scripts}/lightning_ddp.py", gpus=2, steps=3),
    Job("ray", "Ray Train", "python {scripts}/ray_train.py"),
    Job("vllm", "vLLM, generation", "python {scripts}/vllm_generation.py", "vllm"),
    Job("flash-attention", "FlashAttention 4", "python {scripts}/torch_training.py flash_attention_4"),
    Job("trainer-moe", "Transformers' Trainer, Qwen3-MoE", "python {scripts}/trainer.py moe"),
    Job("liger", "Transformers' Trainer, Liger kernels", "python {scripts}/trainer.py liger"),
    Job("diffusers", "diffusers with accelerate, FP16", "python {scripts}/diffusion.py"),
    Job("timm", "timm, ResNet-50", "python {scripts}/torch_training.py resnet", steps=3),
    Job("fsdp2", "FSDP2, with a checkpoint", f"{torchrun(2)} {{scripts}}/torch_training.py fsdp2", gpus=2),
    Job("flex-attention", "FlexAttention", "python {scripts}/torch_training.py flex_attention"),
    Job("compile", "torch.compile with CUDA graphs", "python {scripts}/torch_training.py compiled"),
    Job("float8", "torchao, float8", "python {scripts}/torch_training.py float8"),
    Job("muon", "Muon, with activation checkpointing", "python {scripts}/torch_training.py muon"),
]


def uv(*arguments, env=None):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True, env={**os.environ, **(env or {})})


def toolkit_of(venv):
    return {"CUDA_HOME": str(venv / SITE / "nvidia/cu13"), "PATH": f"{venv}/bin:{os.environ['PATH']}"}


def make_venv(venv, options):
    pinned = STACK if venv.name == "megatron" else SCRIPTS / f"{venv.name}.txt"
    pins = re.findall(r"(?m)^[\w.-]+==\S+", pinned.read_text())
    stamp = venv / "pins.txt"
    if stamp.exists() and stamp.read_text().split() == pins:
        return
    uv("venv", "--allow-existing", "--no-project", "--python", options.python, venv)
    install = ["pip", "install", "--python", venv, "--no-deps", *(f"--find-links={each}" for each in options.wheels)]
    compiled = [pin for pin in pins if pin.startswith("transformer-engine-torch")]
    uv(*install, *(pin for pin in pins if pin not in compiled))
    # NVIDIA's wheels lack the names that a linker looks for. An image has these links too.
    nvidia = venv / SITE / "nvidia"
    links = {each.with_name(each.name.partition(".so")[0] + ".so"): each.name for each in nvidia.glob("*/lib/*.so.*")}
    for link, target in {**links, nvidia / "cu13/lib64": "lib"}.items():
        if not link.exists():
            link.symlink_to(target)
    if compiled:
        # Megatron-LM's Makefile asks this program how the venv's extensions are named. An image has one too.
        (venv / "bin/python3-config").unlink(missing_ok=True)
        (venv / "bin/python3-config").symlink_to(f"{(venv / 'bin/python').resolve()}-config")
        uv(*install, "wheel", "pip")
        settings = {"NVTE_PYTORCH_FORCE_BUILD": "TRUE", "NVTE_BUILD_USE_NVIDIA_WHEELS": "1", **toolkit_of(venv)}
        for variable, part in (("CPATH", "include"), ("LIBRARY_PATH", "lib")):
            settings[variable] = ":".join(map(str, nvidia.glob(f"*/{part}")))
        uv(*install, "--no-build-isolation", *compiled, env=settings)
    stamp.write_text("\n".join(pins))


def offline(*command):
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", "--net", *as_root, sys.executable, "-c", RAISE_LOOPBACK, *map(str, command)]


def members_of(namespace):
    """Give each process's folder in /proc. Unlike a walk from the parent, this finds those that left their parent."""
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "ns/net").readlink() == namespace:
                yield entry


def own_kibibytes(entry):
    with contextlib.suppress(OSError):
        return sum(map(int, re.findall(r"\nPss: +(\d+)", (entry / "smaps_rollup").read_text())))
    return 0


def measure(process):
    """Sample the job once a second. Memory that its processes share is counted once."""
    start, ticks, peak, most_resident = time.monotonic(), {}, 0, 0
    while (namespace := Path(f"/proc/{process.pid}/ns/net").readlink()) == Path("/proc/self/ns/net").readlink():
        time.sleep(0.01)
    # While this is open, no other namespace can get the same number.
    with open(f"/proc/{process.pid}/ns/net", "rb"):
        while process.poll() is None:
            members, resident = list(members_of(namespace)), 0
            for entry in members:
                with contextlib.suppress(OSError):
                    fields = (entry / "stat").read_text().rpartition(")")[2].split()
                    ticks[entry.name] = int(fields[11]) + int(fields[12])
                    resident += int(fields[21])
            # The exact figure is slow to read, so it is read only when the rough one has grown.
            if resident > 1.03 * most_resident:
                most_resident, peak = resident, max(peak, sum(map(own_kibibytes, members)))
            time.sleep(1)
        left = [int(entry.name) for entry in members_of(namespace)]
        for number in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(number, signal.SIGKILL)
    cpu = sum(ticks.values()) / os.sysconf("SC_CLK_TCK")
    return {"seconds": time.monotonic() - start, "cpu_seconds": cpu, "memory": peak * 1024, "processes_left": len(left)}


def run(job, gpu, options):
    folder, venv = options.folder, options.folder / "venvs" / job.venv
    work, result = folder / "work" / f"{job.name}-{gpu}", folder / "results" / f"{job.name}-{gpu}"
    for each in (work, result):
        shutil.rmtree(each, ignore_errors=True)
        each.mkdir(parents=True)
    # torchtitan's debug model looks for its tokenizer and data in this place.
    (work / "tests").mkdir()
    (work / "tests/assets").symlink_to(folder / "assets")
    # Without this file of a cluster's, Ray asks each cloud's metadata service where it is.
    (work / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {"HOME": str(work), "IMGTOOL_CACHE_DIR": str(folder / "cache"), **OFFLINE, **toolkit_of(venv)}
    environment |= job.variables
    words = [word.format(scripts=SCRIPTS, megatron=options.megatron) for word in shlex.split(job.command)]
    numbers = [f"--{name}={number}" for name, number in (("gpus", job.gpus), ("steps", job.steps)) if number]
    simulate = ["--simulate", gpu, *numbers, *job.flags]
    command = offline(sys.executable, "-m", "imgtool", "run", *simulate, "--venv", venv, "--report", result, "--")
    with (result / "log").open("w") as log:
        process = subprocess.Popen(
            command + words, cwd=work, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        measured = measure(process)
    report = result / "report.json"
    findings = json.loads(report.read_text())["findings"] if report.exists() else []
    main = next((each for each in findings if each["id"] == "simulate.run"), {"status": "no report", "evidence": {}})
    verdict, measured["evidence"] = main["status"], main["evidence"]
    problems = {each["id"]: each["message"] for each in findings if each["status"] in ("warn", "fail")}
    measured["written"] = sum(path.lstat().st_blocks * 512 for path in work.rglob("*"))
    (result / "result.json").write_text(json.dumps({"verdict": verdict, "problems": problems, **measured}))
    shutil.rmtree(work)
    print(f"{job.name} on {gpu}: {verdict}", *problems.values(), sep="\n    ", file=sys.stderr, flush=True)


def print_table(folder):
    """Return whether every job that has run has passed."""
    print("| job | GPUs | " + " | ".join(f"{gpu.upper()} | time (CPU) | host memory" for gpu in GPUS) + " |")
    print("|---" * (2 + 3 * len(GPUS)) + "|")
    verdicts = []
    for job in JOBS:
        cells = [job.title, str(job.gpus)]
        for result in (result_of(folder, job, gpu) for gpu in GPUS):
            if not result:
                cells += ["not run", "", ""]
                continue
            verdicts.append(result["verdict"])
            warnings = [name.removeprefix("simulate.") for name in result["problems"] if name != "simulate.run"]
            cells += [
                result["verdict"] + (f" (warns: {', '.join(warnings)})" if warnings else ""),
                f"{result['seconds']:.0f} s ({result['cpu_seconds']:.0f} s)",
                f"{result['memory'] / 2**30:.1f} GiB",
            ]
        print("| " + " | ".join(cells) + " |")
    print(f"\n{verdicts.count('pass')} of {len(verdicts)} runs passed.")
    return set(verdicts) <= {"pass"}


def result_of(folder, job, gpu):
    path = folder / "results" / f"{job.name}-{gpu}" / "result.json"
    return json.loads(path.read_text()) if path.exists() else None


def parser_for(description, gpus):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--megatron", type=lambda name: Path(name).absolute(), help="a checkout of Megatron-LM")
    parser.add_argument("--only", nargs="*", metavar="JOB", help="with no name, only print the table")
    parser.add_argument("--gpu", nargs="+", default=gpus)
    parser.add_argument("--keep", action="store_true", help="keep the venvs, for the next run to use")
    parser.add_argument("--python", default="3.13", help="a Python 3.13 with its headers")
    parser.add_argument("--wheels", action="append", default=[], help="a folder with transformer-engine-torch, built")
    return parser


def run_all(runs, options):
    """Each of the runs is a job and a GPU."""
    has_checkout = options.megatron and (options.megatron / "pretrain_gpt.py").exists()
    if any(job.venv == "megatron" for job, _ in runs) and not has_checkout:
        sys.exit("Give --megatron a checkout of Megatron-LM, or name other jobs with --only.")
    venvs, assets = options.folder / "venvs", options.folder / "assets"
    if any(job.venv != "megatron" for job, _ in runs) and not assets.exists():
        make_venv(venvs / "training", options)
        unfinished = assets.with_suffix(".part")
        subprocess.run(offline(venvs / "training/bin/python", SCRIPTS / "make_assets.py", unfinished), check=True)
        unfinished.rename(assets)
    for job, gpu in runs:
        make_venv(venvs / job.venv, options)
        run(job, gpu, options)
    if runs and not options.keep:
        shutil.rmtree(venvs)


def chosen(jobs, options):
    by_name = {job.name: job for job in jobs}
    if unknown := set(options.only or ()) - set(by_name):
        sys.exit(f"There is no job {unknown.pop()}. These exist: {', '.join(by_name)}.")
    return [(by_name[name], gpu) for name in (by_name if options.only is None else options.only) for gpu in options.gpu]


def main():
    options = parser_for(__doc__, GPUS).parse_args()
    run_all(chosen(JOBS, options), options)
    return not print_table(options.folder)


if __name__ == "__main__":
    sys.exit(main())
