"""Loss against bytes: dense training, DGC and local steps on one language model."""

import jax
import numpy as np

from benchmarks.harness import main, print_table
from benchmarks.traffic_link import link
from benchmarks.traffic_runs import SETUPS, WORKERS, losses


def compared(title, names):
    mean = lambda name: np.mean(losses(*SETUPS[name])[1])
    dense, rows = SETUPS["Dense AdamW"][0].traffic(WORKERS), []
    for name in names:
        (rates, each), traffic = losses(*SETUPS[name]), SETUPS[name][0].traffic(WORKERS)
        rows.append(
            (
                name,
                ", ".join(f"{rate:.2g}" for rate in rates),
                ", ".join(f"{loss:.3f}" for loss in each),
                *(f"{mean(name) / mean(f'Dense {own}') - 1:+.1%}" for own in ("AdamW", "Muon")),
                f"{dense.payload / traffic.payload:.0f}×",
                f"{traffic.sent / 1e6:.1f}",
                f"{traffic.received / 1e6:.1f}",
            )
        )
    header = "Set-up", "Tuned rates", "Held-out loss of each seed", "Against dense AdamW"
    header += "Against dense Muon", "Fewer bytes, large leaves", "MB sent", "MB received"
    print_table(title, header, rows)


def every_step():
    compared("An exchange at every step", [k for k, (own, _) in SETUPS.items() if not own.every])


def rounds():
    compared("Local steps", [name for name, (own, _) in SETUPS.items() if own.every])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", WORKERS)
    main(__doc__, [every_step, rounds, link])
