"""Runs any command on a simulated GPU, which checks launches and memory as a real one does and runs no kernel.

    with simulator.simulate(gpu, count, scratch) as simulation:     # raises library.NoCompiler
        status = subprocess.call(command, env={**os.environ, **simulation.environment})
        summary = simulation.summary()
    print(text.describe(summary))
    findings = verdicts.judge(summary, status, subject="train.py")

`execution.run_command` does the first three lines. A caller that caught the command's exception itself passes its
text to `judge` as `error`.

| module | job |
|---|---|
| `simulator` | the environment variables that put a process tree on the simulated GPU |
| `activity` | what happened, read from the log that the simulated processes write |
| `ending` | ends a command after its optimizer steps, or on a signal |
| `verdicts`, `failures`, `faults`, `text` | the `simulate.*` findings, and the summary for people |
| `hardware` | what each GPU says about itself |
| `library`, `entry_points`, `native/`, `names/` | the library that replaces CUDA, NVML, cuBLAS, cuDNN and NCCL |
| `startup/`, `hooks/` | what runs in each simulated Python process |
"""
