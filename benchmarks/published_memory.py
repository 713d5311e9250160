"""Compares simulated peaks with those that NVIDIA measured on H100 and GB200 in Megatron-LM's functional tests.

usage: tools/dev python benchmarks/published_memory.py FOLDER --megatron CHECKOUT [--keep] [--only CASE...]

A case is any folder under tests/functional_tests/test_cases that runs pretrain_gpt.py. Its arguments, its number of
GPUs and the published figure are read from the checkout. It shares FOLDER and its venvs with jobs.py.
"""

import json
import shlex
import statistics
import sys

import jobs
import yaml

STEP = 3
CASES = [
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
    "gpt/gpt3_mcore_tp4_pp1_resume_torch_dist",
    "moe/gpt3_mcore_te_tp2_pp1_te_8experts2parallel_ddp_average_in_collective",
    "moe/gpt3_mcore_te_tp2_pp1_te_8experts2parallel_overlap_grad_reduce_param_gather_groupedGEMM",
    "moe/gpt3_mcore_te_tp2_pp1_te_a2a_ovlp_8experts_etp1_ep4",
    "moe/gpt3_mcore_te_tp2_zp_z3_resume_torch_dist_te_8experts2parallel_top2router",
    "moe/gpt3_mcore_tp2_pp2_ep2_te_4experts2parallel",
    "moe/gpt3_moe_mcore_te_ep8_resume_torch_dist_dist_optimizer",
]
# These name files and services of NVIDIA's cluster. GPT-2's tokenizer is replaced by one of the same size.
LEFT_OUT = """--data-path --vocab-file --merge-file --data-cache-path --save --load --tensorboard-dir --async-save
    --use-persistent-ckpt-worker --use-checkpoint-opt_param-scheduler"""
GPT_2 = {"--tokenizer-type": "NullTokenizer", "--vocab-size": 50257}
# The stack has neither apex nor FlashAttention 2, so Transformer Engine chooses the attention backend.
FOR_THE_STACK = {"--mock-data": True, "--no-gradient-accumulation-fusion": True, "--num-workers": 0}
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


def job_of(megatron, case, gpu):
    config = yaml.safe_load((folder_of(megatron, case) / "model_config.yaml").read_text())
    given = config["MODEL_ARGS"]
    arguments = {name: value for name, value in given.items() if name not in LEFT_OUT.split()} | FOR_THE_STACK
    if "--vocab-file" in given:
        arguments |= GPT_2
    if arguments.get("--attention-backend") == "flash":
        del arguments["--attention-backend"]
    words = ["python", "{megatron}/pretrain_gpt.py"]
    for name, value in arguments.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [name, *map(str, values)] if value is not False else []
    variables = AS_IN_THE_CONTAINER | {name: str(value) for name, value in config.get("ENV_VARS", {}).items()}
    flags = (f"--world-size={world_size(megatron, case, gpu)}",)
    return jobs.Job(case.replace("/", "-"), case, shlex.join(words), "megatron", None, STEP, flags, variables)


def published(megatron, case, gpu):
    path = folder_of(megatron, case) / f"golden_values_dev_dgx_{gpu}.json"
    return int(json.loads(path.read_text())["mem-max-allocated-bytes"]["values"][str(STEP)])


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
