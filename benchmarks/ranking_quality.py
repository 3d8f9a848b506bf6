"""Trains the ranking configs that have a published result, and prints their test figures.

    python benchmarks/ranking_quality.py --data=DIR --workdir=DIR [--seeds=3] [CONFIG ...]

DIR holds frappe/, census_kdd/ and criteo_kaggle_sample.tsv.gz. Finished runs are not repeated and
unfinished ones resume, so the same command goes on where it stopped; give a changed config another
--workdir. The exit status is 1 if a run fails or a mean is below its goal.
"""

import argparse
import concurrent.futures
import json
import pathlib
import statistics
import subprocess
import sys

# Each config's data, metric and goal. On Frappe that is BARS's AUC less 0.001.
CASES = {
    "criteo_small_deepfm": ("criteo_kaggle_sample.tsv.gz", "auc", 0.765),
    "census_mmoe": ("census_kdd", "y_income/auc", 0.950),
    "census_ple": ("census_kdd", "y_income/auc", 0.950),
    "census_shared_bottom": ("census_kdd", "y_income/auc", 0.950),
    "frappe_finalmlp": ("frappe", "auc", 0.9851),
    "frappe_deepfm": ("frappe", "auc", 0.9832),
    "frappe_dcn_v2": ("frappe", "auc", 0.9835),
    "frappe_xdeepfm": ("frappe", "auc", 0.9835),
    "frappe_autoint": ("frappe", "auc", 0.9821),
}
COLUMNS = "Config | Seeds | Validation AUC | Test AUC | Each seed | Test logloss | Goal"


def train(name, seed, options):
    """Returns a run's result, or `None` if it fails."""
    workdir = options.workdir / f"{name}-{seed}"
    if not (result := workdir / "result.json").exists():
        flags = [f"--config={name}", f"--data={options.data / CASES[name][0]}"]
        flags += [f"--workdir={workdir}", *(f"--set={x}" for x in [*options.set, f"seed={seed}"])]
        with open(log := f"{workdir}.log", "a") as file:
            command = [sys.executable, "-m", "recjax", "train", *flags]
            if subprocess.run(command, stdout=file, stderr=file).returncode:
                print(f"{name} failed with seed {seed}; see {log}.", file=sys.stderr)
                return None
    return json.loads(result.read_text())


def report(name, results):
    """Prints a row, and returns whether the goal is met."""
    _, metric, goal = CASES[name]

    def mean(key):
        values = [each[key] for each in results if key in each]
        return f"{statistics.mean(values):.4f}" if values else ""

    aucs = [each[metric] for each in results]
    is_met = bool(aucs) and statistics.mean(aucs) >= goal
    cells = [f"`{name}`", len(aucs), mean(f"best_{metric}"), mean(metric)]
    cells += [", ".join(f"{auc:.4f}" for auc in aucs), mean(metric.replace("auc", "logloss"))]
    print("|", " | ".join(map(str, cells)), f"| {goal:.4f}{'' if is_met else ', missed'} |")
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help=", ".join(CASES))
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--workdir", type=pathlib.Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    names = options.configs or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(CASES)}")
    options.workdir.mkdir(parents=True, exist_ok=True)
    runs = [(name, seed) for seed in range(options.seeds) for name in names]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(runs, pool.map(lambda run: train(*run, options), runs), strict=True))
    print(f"| {COLUMNS} |\n|{'---|' * (COLUMNS.count('|') + 1)}")
    met = [report(name, [r for (n, _), r in results.items() if r and n == name]) for name in names]
    return not (all(met) and all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
