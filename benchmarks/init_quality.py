"""Compares `recjax init` and `recjax train`, with no edit, against logistic regression.

    python benchmarks/init_quality.py DATA [NAME]... [--seeds=1] [--validation]

DATA is the folder of the tests' real data. Logistic regression gets the same training and held-out
rows, with one-hot categories and standardized logarithms of the numbers; its C is chosen on the
last training rows. `--validation` first drops the held-out rows, for changing init's rules.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import polars as pl
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from recjax.config.loading import load_config

COUNTS = [f"I{i}" for i in range(1, 14)]
AMOUNTS = ["age", "wage_per_hour", "capital_gains", "capital_losses", "stock_dividends"]
AMOUNTS += ["num_emp", "weeks_worked", "instance_weight"]
# The file, its label, and the columns that logistic regression takes as numbers.
TABLES = {
    "avazu": ("avazu/sample.parquet", "click", []),
    "frappe": ("frappe/train.parquet", "label", []),
    "census": ("census_kdd/train.parquet", "y_income", AMOUNTS),
    "criteo": ("criteo_kaggle_sample.tsv.gz", "label", COUNTS),
}


def recjax(*arguments):
    command = [sys.executable, "-m", "recjax", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)


def read(path):
    if path.suffix == ".parquet":
        return pl.read_parquet(path)
    types = dict.fromkeys(["label", *COUNTS], pl.Int64) | {f"C{i}": pl.String for i in range(1, 27)}
    return pl.read_csv(path, separator="\t", has_header=False, schema=types)


def logistic_auc(frame, label, numeric, num_train, c):
    parts, labels = [], frame[label].to_numpy()
    ids = frame.drop(label, *numeric).select(pl.all().rank("dense").fill_null(0)).to_numpy()
    parts.append(OneHotEncoder(handle_unknown="ignore").fit(ids[:num_train]).transform(ids))
    if numeric:
        logs = np.log1p(frame[numeric].fill_null(0).to_numpy().clip(0))
        parts.append(StandardScaler().fit(logs[:num_train]).transform(logs))
    x = scipy.sparse.hstack(parts).tocsr()
    model = LogisticRegression(C=c, max_iter=1000).fit(x[:num_train], labels[:num_train])
    return roc_auc_score(labels[num_train:], model.decision_function(x[num_train:]))


def draft(path, label, output):
    """Runs init, and returns the share of the last rows that its config holds out."""
    recjax("init", f"--data={path}", f"--label={label}", f"--output={output}")
    data = load_config(output).data
    assert data.split == "tail"
    return data.eval_fraction


def compare(path, label, numeric, seeds, validation, folder):
    frame = read(path)
    fraction = draft(path, label, config := folder / "config.toml")
    if validation:
        frame = frame.head(frame.height - int(frame.height * fraction))
        frame.write_parquet(path := folder / "training.parquet")
        fraction = draft(path, label, config := folder / "training.toml")
    results = []
    for seed in range(seeds):
        workdir = folder / f"run-{seed}"
        flags = f"--config={config}", f"--data={path}", f"--workdir={workdir}", f"--set=seed={seed}"
        recjax("train", *flags)
        results.append(json.loads((workdir / "result.json").read_text()))
    num_train = frame.height - int(frame.height * fraction)
    inner = frame.head(num_train), label, numeric, round(num_train * (1 - fraction))
    c = max((0.03, 0.1, 0.3, 1.0), key=lambda each: logistic_auc(*inner, each))
    floor = logistic_auc(frame, label, numeric, num_train, c)
    aucs = ", ".join(f"{result['auc']:.4f}" for result in results)
    return f"{num_train:,} | {frame.height - num_train:,} | {floor:.4f} (C = {c}) | {aucs}"


def main():
    warnings.filterwarnings("ignore", "'C' was deprecated")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("names", nargs="*", default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--validation", action="store_true")
    options = parser.parse_args()
    print("| Data | Training rows | Held-out rows | Logistic regression | init and train |")
    print("|---|---|---|---|---|")
    for name in options.names:
        file, label, numeric = TABLES[name]
        with tempfile.TemporaryDirectory() as folder:
            arguments = options.seeds, options.validation, pathlib.Path(folder)
            row = compare(options.data / file, label, numeric, *arguments)
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
