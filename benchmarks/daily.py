"""Compares continuing day by day with training on all days at once, on a Criteo sample.

    python benchmarks/daily.py SAMPLE.tsv.gz [--config=NAME] [--tables=KIND]... [--seeds=1]

The sample's last seventh is held out, and the 1,000 rows before it are a last short day. The rest
is cut into six days, in the file's order. `--validation` first drops the held-out rows, for
changing how a run continues.
"""

import argparse
import gzip
import pathlib
import tempfile

import recjax

TABLES = {"vocabularies": [], "hash": ["embeddings.kind=hash"]}
NUM_DAYS, FURTHER_ROWS = 6, 1000


def write_days(lines, folder):
    def write(name, own):
        (folder / f"{name}.tsv").write_bytes(b"".join(own))

    held_out = len(lines) - len(lines) // 7
    end = held_out - FURTHER_ROWS
    write("held_out", lines[held_out:])
    write("further", lines[end:held_out])
    write("all", lines[:end])
    for day in range(NUM_DAYS):
        write(f"day{day}", lines[end * day // NUM_DAYS : end * (day + 1) // NUM_DAYS])


def compare(config, folder, runs):
    """Returns the held-out AUC at once, day by day, and after the further rows."""

    def train(name, parent=None):
        data, before = folder / f"{name}.tsv", parent and runs / parent
        return recjax.train(config, data, runs / name, continue_from=before)["auc"]

    at_once = train("all")
    days = [train(f"day{day}", f"day{day - 1}" if day else None) for day in range(NUM_DAYS)]
    return at_once, days[-1], train("further", "all")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=pathlib.Path)
    parser.add_argument("--config", default="criteo_small_dlrm")
    parser.add_argument("--tables", action="append", choices=TABLES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    lines = gzip.decompress(args.sample.read_bytes()).splitlines(keepends=True)
    if args.validation:
        lines = lines[: len(lines) - len(lines) // 7]
    print("Tables, seed: AUC at once; day by day (gain); after 1,000 further rows (gain)")
    with tempfile.TemporaryDirectory() as name:
        write_days(lines, folder := pathlib.Path(name))
        for kind in args.tables or TABLES:
            for seed in range(args.seeds):
                settings = [*TABLES[kind], f"seed={seed}", "data.eval_data=held_out.tsv"]
                config = recjax.load_config(args.config, settings)
                at_once, *others = compare(config, folder, folder / f"{kind}-{seed}")
                figures = "; ".join(f"{auc:.4f} ({auc - at_once:+.4f})" for auc in others)
                print(f"{kind}, {seed}: {at_once:.4f}; {figures}", flush=True)


if __name__ == "__main__":
    main()
