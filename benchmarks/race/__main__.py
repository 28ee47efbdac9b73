"""Races edgerun against its peers, and writes each workload's figures as JSON.

    python -m benchmarks.race WORKLOAD ... [--device cuda]

Results go to $OUT, or else to benchmarks/results. It exits 1 if an entrant's outputs disagree with edgerun's.
"""

import argparse
import importlib
import logging
import time
from pathlib import Path

import torch

from benchmarks.performance_tables import race_section
from benchmarks.race.entrants import ENTRIES
from benchmarks.race.running import race
from benchmarks.result_files import WORKLOADS, save_result
from edgerun import EdgerunError

GPU_SECONDS = 20.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--entrants", nargs="+", choices=ENTRIES, help="by default, all that suit the device")
    parser.add_argument("--seconds", type=float, help="of interleaved timing, for each workload")
    parser.add_argument("--limit-s", type=float, help="give up on entrants whose set-up would take a race past this")
    parser.add_argument("--bundles", type=Path, metavar="DIR", help="keep bundles here, and reuse those it holds")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("race").setLevel(logging.INFO)

    disagreed = False
    for name in options.workloads:
        end_s = options.limit_s and time.monotonic() + options.limit_s
        seconds = options.seconds or (GPU_SECONDS if options.device == "cuda" else WORKLOADS[name])
        bundle = options.bundles and options.bundles / f"{name}.edgerun"
        try:
            workload = importlib.import_module(f"benchmarks.race.{name.removesuffix('-tiny')}_workload").workload(name)
            result = race(workload, options.device, options.entrants, seconds, bundle=bundle, end_s=end_s)
        except EdgerunError as error:
            parser.exit(2, f"error: {error}\n")
        command = ["python -m benchmarks.race", name, *(["--device cuda"] if options.device == "cuda" else [])]
        command += ["--entrants", *options.entrants] if options.entrants else []
        command += [f"--seconds {seconds:g}"] if options.seconds else []
        result["command"] = " ".join(command)
        print(race_section(save_result(f"race_{name}_{result['device']}", result)))
        disagreed |= any(record["status"] == "disagrees" for record in result["entrants"].values())
    parser.exit(int(disagreed))


if __name__ == "__main__":
    main()
