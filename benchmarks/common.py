"""What the benchmarks share. docs/benchmarks.md describes the data folder that they take."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import tau_probe
from tau_probe.runtime.settings import Runtime
from tau_probe_cli.main import tune_process

COMMAND = [str(Path(sys.executable).with_name("tau-probe"))]
OOD = ("cifar100", "svhn", "tinyimagenet")


def run_parts(about, *parts, **options):
    """Run the named functions, or all of them. Each takes the parsed arguments."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", help=", ".join(named))
    for name, default in options.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(named):
        parser.error(f"unknown part: {unknown.pop()}")
    warnings.simplefilter("ignore")
    tune_process()
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads,",
        Runtime().resolved_precision(),
    )
    for name in arguments.parts or named:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            named[name](arguments)
            os.chdir(arguments.data)


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def features(folder, backbone, scorer="auto"):
    return tau_probe.embed(folder, backbone=backbone, scorer=scorer, cache=True)


def auroc(known, unfamiliar):
    from sklearn.metrics import roc_auc_score

    return 100 * roc_auc_score([0] * len(known) + [1] * len(unfamiliar), [*known, *unfamiliar])


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


# A child's peak memory starts from its parent's, so a small process in between does the launching.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def process(*command):
    """The seconds and peak megabytes of a whole process, on Linux."""
    started = time.perf_counter()
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, int(done.stdout) / 1024
