"""Run one benchmark: `python -m benchmarks NAME [SECTION ...]`."""

import runpy
import sys

NAMES = [
    "step",
    "train_step",
    "auto_cast",
    "cost_model",
    "quality",
    "muon",
    "soap",
    "dgc",
    "traffic",
    "compact",
    "any_optimizer",
    "compile_time",
    "spread",
    "spikes",
    "loss_scale",
    "diagnose",
    "checkup",
    "cpu",
    "gpu",
    "picture",
]

if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
    sys.exit(f"Name a benchmark, and any of its sections: {', '.join(NAMES)}.")
runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
