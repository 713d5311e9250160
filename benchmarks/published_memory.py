"""Compares simulated peaks with those that NVIDIA measured on H100 and GB200 in Megatron-LM's functional tests.

usage: tools/dev python benchmarks/published_memory.py FOLDER --megatron CHECKOUT [--keep] [--only CASE...]

A case is any folder under tests/functional_tests/test_cases that runs pretrain_gpt.py with Transformer Engine's
layers, since Megatron's own need apex. Its arguments, its number of GPUs and the published figure are read from the
checkout. It shares FOLDER and its venvs with jobs.py.
"""

import json
import shlex
import statistics
import sys

import jobs
import yaml

CASES = [
    "gpt/gpt3_7b_tp1_pp4_memory_speed",
    "gpt/gpt3_7b_tp4_pp1_memory_speed",
    *(
        f"gpt/gpt3_mcore_te_{each}"
        for each in (
            "tp1_pp1_dist_optimizer_no_mmap_bin_files",
            "tp1_pp1_resume_torch_dist_uniform_full_recompute",
            "tp1_pp2_resume_torch_dist_rope_embeddings",
            "tp1_pp4_vp1",
            "tp2_pp1_resume_torch_dist_cp2_nondeterministic",
            "tp2_pp1_resume_torch_dist_multi_dist_optimizer_instances",
            "tp2_pp2_cp2_nondeterministic",
            "tp2_pp2_cross_entropy_loss_fusion",
            "tp2_pp2_mla",
            "tp2_zp_z3_resume_fsdp_dtensor",
            "tp4_pp1_dist_optimizer_overlap_grad_reduce_param_gather",
            "tp4_pp1_resume_torch_dist_qk_layernorm_test_mode",
        )
    ),
    "moe/gpt3_mcore_cp2_pp2_ep2_te_4experts2parallel_nondeterministic",
    "moe/gpt3_mcore_te_tp2_pp1_te_8experts2parallel_ddp_average_in_collective",
    "moe/gpt3_mcore_te_tp2_pp1_te_8experts2parallel_overlap_grad_reduce_param_gather_groupedGEMM",
    "moe/gpt3_mcore_te_tp2_pp1_te_a2a_ovlp_8experts_etp1_ep4",
    "moe/gpt3_mcore_te_tp2_zp_z3_resume_torch_dist_te_8experts2parallel_top2router",
    "moe/gpt3_moe_mcore_te_ep8_resume_torch_dist_dist_optimizer",
    "moe/gpt3_moe_mcore_te_tp4_ep2_etp2_pp2_scoped_cudagraph",
]
# These go with the paths of NVIDIA's cluster, which are left out too.
LEFT_OUT = """--async-save --use-persistent-ckpt-worker --use-checkpoint-opt_param-scheduler --wandb-project
    --wandb-entity"""
# A tokenizer is replaced by one that needs no file and has the same size.
VOCABULARIES = {"bpe/vocab.json": 50257, "nemotron_2_256k.model": 256000, "128k.vocab.json": 131072}
# Fused gradient accumulation needs apex, which the stack lacks.
FOR_THE_STACK = {"--mock-data": True, "--num-workers": 0, "--no-gradient-accumulation-fusion": True}
# The torch in NVIDIA's container keeps a cuBLAS workspace for each thread and stream. Later ones need this to do so.
AS_IN_THE_CONTAINER = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}


def world_size(megatron, case, gpu):
    for path in sorted((megatron / "tests/test_utils/recipes" / gpu).glob("*.yaml")):
        recipe = yaml.safe_load(path.read_text())
        if any(case.rpartition("/")[2] in each.get("test_case", ()) for each in recipe.get("products", ())):
            return recipe["spec"]["nodes"] * recipe["spec"]["gpus"]
    return 8


def folder_of(megatron, case):
    return megatron / "tests/functional_tests/test_cases" / case


def arguments_of(given, gpu):
    arguments = {name: value for name, value in given.items() if name not in LEFT_OUT.split() and "$" not in str(value)}
    files = " ".join(map(str, given.values()))
    if size := given.get("--vocab-size") or next((size for name, size in VOCABULARIES.items() if name in files), None):
        arguments |= {"--tokenizer-type": "NullTokenizer", "--vocab-size": size}
    # The stack has no FlashAttention 2 either, so Transformer Engine chooses the backend.
    if arguments.get("--attention-backend") == "flash":
        del arguments["--attention-backend"]
    # On Blackwell, only FlashAttention 2 fuses deterministic attention with dropout. It keeps no mask, so attention
    # without dropout needs the same memory.
    if gpu != "h100" and arguments.get("--attention-backend") != "unfused":
        arguments["--attention-dropout"] = 0
    for name, value in (arguments | FOR_THE_STACK).items():
        if value is True:
            yield name
        elif str(value).startswith("["):
            yield from (name, *(map(str, value) if isinstance(value, list) else value.strip("[]").split()))
        elif value is not False:
            yield from (name, str(value))


def job_of(megatron, case, gpu):
    config = yaml.safe_load((folder_of(megatron, case) / "model_config.yaml").read_text())
    command = shlex.join(["python", "{megatron}/pretrain_gpt.py", *arguments_of(config["MODEL_ARGS"], gpu)])
    variables = AS_IN_THE_CONTAINER | {name: str(value) for name, value in config.get("ENV_VARS", {}).items()}
    flags = (f"--world-size={world_size(megatron, case, gpu)}",)
    steps = 4 if "cuda-graph" in command else 3
    return jobs.Job(case.replace("/", "-"), case, command, "megatron", None, steps, flags, variables)


def published(megatron, case, gpu):
    """Give the peak after as many steps as are simulated. Some cases have a figure only for every fifth step."""
    path = folder_of(megatron, case) / f"golden_values_dev_dgx_{gpu}.json"
    peaks, steps = json.loads(path.read_text())["mem-max-allocated-bytes"]["values"], job_of(megatron, case, gpu).steps
    return next(int(size) for step, size in peaks.items() if int(step) >= steps)


def main():
    parser = jobs.parser_for(__doc__, ["h100", "gb200"])
    options = parser.parse_args()
    if not options.megatron:
        parser.error("Give --megatron a checkout of Megatron-LM.")
    cases = CASES if options.only is None else options.only
    jobs.run_all([(job_of(options.megatron, case, gpu), gpu) for case in cases for gpu in options.gpu], options)

    differences = []
    print("| case | " + " | ".join(f"{gpu.upper()}, published | difference" for gpu in options.gpu) + " |")
    print("|---" * (1 + 2 * len(options.gpu)) + "|")
    for case in dict.fromkeys([*CASES, *cases]):
        cells = [f"`{case}`"]
        for gpu in options.gpu:
            result = jobs.result_of(options.folder, job_of(options.megatron, case, gpu), gpu)
            real = published(options.megatron, case, gpu)
            cells.append(f"{real / 2**20:,.0f} MiB")
            if result and result["verdict"] == "pass":
                # NVIDIA's figure is the last rank's, which is in the last stage of a pipeline.
                differences.append(result["evidence"]["peaks"][-1]["allocated"] / real - 1)
                cells.append(f"{differences[-1]:+.2%}")
            else:
                cells.append(result["verdict"] if result else "not run")
        print("|", " | ".join(cells), "|")
    if sizes := list(map(abs, differences)):
        near = sum(each <= 0.05 for each in sizes)
        print(f"\nThe median difference is {statistics.median(sizes):.2%}, and {near} of {len(sizes)} are within 5%.")


if __name__ == "__main__":
    sys.exit(main())
