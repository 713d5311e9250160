"""Simulates Llama 3 70B on 256 GPUs in three frameworks, and compares ranks that are stood in for with ranks that run.

usage: tools/dev python benchmarks/large_jobs.py FOLDER --megatron CHECKOUT [--keep] [--only JOB...] [--gpu GPU...]

It shares FOLDER and its venvs with jobs.py.
"""

import sys
from dataclasses import replace

import jobs
from jobs import Job

MEGATRON_70B = """torchrun --nproc-per-node 4 {megatron}/pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer
    --vocab-size 128256 --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --seq-length 8192 --max-position-embeddings 8192 --micro-batch-size 1 --global-batch-size 128 --train-iters 2
    --tensor-model-parallel-size 4 --pipeline-model-parallel-size 4 --sequence-parallel --use-distributed-optimizer
    --lr 1e-4 --bf16 --eval-iters 0 --eval-interval 100 --num-workers 0 --no-gradient-accumulation-fusion
    --no-create-attention-mask-in-dataloader --save saved --save-interval 100"""
TITAN_70B = "python {scripts}/titan_llama.py --module titan_llama --config llama_70b"
ZERO_3 = "{scripts}/deepspeed_llama.py"
OF_256 = {"gpus": None, "flags": ("--world-size=256",)}
LARGE = [
    Job(
        "megatron-70b",
        "Megatron-LM, TP4 PP4, with a checkpoint",
        MEGATRON_70B,
        "megatron",
        variables=jobs.ONE_CONNECTION,
        **OF_256,
    ),
    Job("torchtitan-70b", "torchtitan, FSDP with TP8", TITAN_70B, "torchtitan", steps=2, **OF_256),
    Job("zero-3-70b", "DeepSpeed ZeRO-3, with a checkpoint", f"python {ZERO_3} 80", **OF_256),
]
ALL_RUNNING = [
    next(replace(job, name="megatron-4", steps=2) for job in jobs.JOBS if job.name == "megatron-parallel"),
    Job("zero-3-4", "DeepSpeed ZeRO-3, 4 layers of 70B", f"{jobs.torchrun(4)} {ZERO_3} 4", gpus=4, steps=2),
    Job("fsdp2-4", "FSDP2", f"{jobs.torchrun(4)} {{scripts}}/torch_training.py fsdp2", gpus=4),
]
STOOD_IN = [replace(job, name=f"{job.name}-stood-in", flags=("--world-size=4",)) for job in ALL_RUNNING]


def fullest(result):
    return max(each["bytes"] for each in result["evidence"]["peaks"])


def main():
    options = jobs.parser_for(__doc__, ["gb200"]).parse_args()
    jobs.run_all(jobs.chosen([*LARGE, *ALL_RUNNING, *STOOD_IN], options), options)
    print("| job | GPU | ranks that ran | verdict | GPU memory | time | host memory | written |\n" + "|---" * 8 + "|")
    for job, gpu in ((job, gpu) for job in LARGE for gpu in options.gpu):
        if result := jobs.result_of(options.folder, job, gpu):
            seen, sizes = result["evidence"], (result["memory"], result["written"])
            cells = [job.title, gpu.upper(), ", ".join(map(str, seen["ranks_that_ran"])), result["verdict"]]
            cells += [f"{(seen['needed'] or 0) / 2**30:.1f} GiB", f"{result['seconds']:.0f} s"]
            print("|", " | ".join([*cells, *(f"{size / 1e9:.1f} GB" for size in sizes)]), "|")
    print("\n| job on 4 GPUs | peak with all running | with stand-ins | difference |\n" + "|---" * 4 + "|")
    for pair in zip(ALL_RUNNING, STOOD_IN, strict=True):
        if all(results := [jobs.result_of(options.folder, job, options.gpu[0]) for job in pair]):
            whole, part = map(fullest, results)
            title = pair[0].title + "".join(f" ({each['verdict']})" for each in results if each["verdict"] != "pass")
            print(f"| {title} | {whole:,} | {part:,} | {part / whole - 1:+.2%} |")


if __name__ == "__main__":
    sys.exit(main())
