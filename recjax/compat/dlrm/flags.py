"""The flags of dlrm_s_pytorch.py and dlrm_tpu_runner.py, with their defaults."""

import argparse
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from recjax.errors import InputError, suggest

Flags = argparse.Namespace


def _number(kind: type, lowest: float, below: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= (value := kind(text)) < below:
            limit = f" and below {below}" if below < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {lowest}{limit}; got {text}")
        return value

    number.__name__ = kind.__name__  # argparse names it in "invalid int value".
    return number


def _dashed(item: Callable[[str], Any]) -> Callable[[str], list]:
    def dashed(text: str) -> list:
        return [item(part) for part in text.split("-")]

    dashed.__name__ = f"dash-separated {item.__name__}"
    return dashed


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0", ""):
        raise argparse.ArgumentTypeError(f"must be True or False; got {text!r}")
    return text.lower() in ("true", "1")


_POSITIVE, _COUNT, _OPTIONAL = _number(int, 1), _number(int, 0), _number(int, -1)
_SHARE = _number(float, 0, 1)
_PATH = os.path.expanduser  # A shell leaves the ~ of --flag=~/file alone.

# Name: the parser or the choices, the default, and the help. A boolean may stand bare.
_IMPLEMENTED: dict[str, tuple[Any, Any, str]] = {
    "arch-sparse-feature-size": (_POSITIVE, 2, "width of every table"),
    "arch-embedding-size": (_dashed(_POSITIVE), [4, 3, 2], "rows of each table, for random data"),
    "arch-mlp-bot": (_dashed(_POSITIVE), [4, 3, 2], "input width, then the bottom layers"),
    "arch-mlp-top": (_dashed(_POSITIVE), [4, 2, 1], "the top layers"),
    "arch-interaction-op": (("dot", "cat"), "dot", "the interaction"),
    "arch-interaction-itself": (_boolean, False, "keep each vector's product with itself"),
    "loss-function": (("mse", "bce", "wbce"), "mse", "the loss"),
    "loss-weights": (_dashed(_number(float, 0)), [1.0, 1.0], "wbce's weights of labels 0 and 1"),
    "loss-threshold": (_number(float, 0, 0.5), 0.0, "clip probabilities this far from 0 and 1"),
    "round-targets": (_boolean, False, "random labels are 0 or 1"),
    "data-generation": (("random", "dataset"), "random", "where rows come from"),
    "raw-data-file": (_PATH, "", "Kaggle's train.txt"),
    "processed-data-file": (_PATH, "", "the .npz to read, which is made first if it is missing"),
    "data-size": (_POSITIVE, 1, "random samples per epoch"),
    "num-batches": (_COUNT, 0, "batches per epoch, and the most per test"),
    "data-randomize": (("total", "none"), "total", "whether training rows are shuffled"),
    "max-ind-range": (_OPTIONAL, -1, "take ids modulo this"),
    "num-indices-per-lookup": (_POSITIVE, 10, "most ids in a random bag"),
    "num-indices-per-lookup-fixed": (_boolean, False, "every random bag is full"),
    "drop-last": (_boolean, False, "leave out a short last training batch"),
    "mini-batch-size": (_POSITIVE, 1, "samples per update and model-parallel group"),
    "nepochs": (_POSITIVE, 1, "epochs"),
    "optimizer": (("sgd", "adagrad", "rwsadagrad"), "sgd", "the optimizer"),
    "learning-rate": (_number(float, 0), 0.01, "the rate"),
    "lr-num-warmup-steps": (_COUNT, 0, "length of the warm-up"),
    "lr-decay-start-step": (_COUNT, 0, "start of the decay"),
    "lr-num-decay-steps": (_COUNT, 0, "length of the decay"),
    "numpy-rand-seed": (_number(int, 0, 2**32), 123, "the seed"),
    "inference-only": (_boolean, False, "only test"),
    "save-model": (_PATH, "", "the work folder; a run that it holds is resumed"),
    "load-model": (_PATH, "", "start from the weights in this state dict file or work folder"),
    "print-freq": (_POSITIVE, 1, "steps between training lines"),
    "print-time": (_boolean, False, "print ms/it"),
    "print-wall-time": (_boolean, False, "print the time of day"),
    "test-freq": (_OPTIONAL, -1, "steps between tests; -1 for no test"),
    "test-mini-batch-size": (_OPTIONAL, -1, "samples per test batch; -1 for as in training"),
    "mlperf-logging": (_boolean, False, "tests also print recall, precision, F1, AP and AUC"),
    "mlperf-acc-threshold": (_SHARE, 0.0, "stop above this test accuracy"),
    "mlperf-auc-threshold": (_SHARE, 0.0, "stop above this test AUC"),
    "use-gpu": (_boolean, False, "run on all GPUs"),
    "use-tpu": (_boolean, False, "run on a TPU, or without one on as many CPU devices"),
    "tpu-cores": (_POSITIVE, 8, "devices"),
    "tpu-model-parallel-group-len": (_POSITIVE, 1, "devices that share one copy of the tables"),
    "tpu-metrics-debug": (_boolean, False, "print XLA's compilations"),
    "num-workers": (_COUNT, 0, "no effect: rows are always read ahead"),
    "test-num-workers": (_OPTIONAL, -1, "no effect: rows are always read ahead"),
    "memory-map": (_boolean, False, "no effect: rows are always streamed"),
    "dataset-multiprocessing": (_boolean, False, "no effect: files are parsed in threads"),
    "print-config": (_boolean, False, "print the run as a config for recjax train, and stop"),
}

# What to do instead, and the flags that it goes for. Each is accepted only at its default.
_NOT_IMPLEMENTED: dict[str, dict[str, Any]] = {
    "To shrink tables use --max-ind-range.": {
        "qr-flag": False,
        "qr-threshold": 200,
        "qr-operation": "mult",
        "qr-collisions": 4,
        "md-flag": False,
        "md-threshold": 200,
        "md-temperature": 0.3,
        "md-round-dims": False,
    },
    "Use recjax preprocess and recjax train, which read Terabyte's days.": {
        "data-set": "kaggle",
        "mlperf-bin-loader": False,
        "mlperf-bin-shuffle": False,
    },
    "Random ids are uniform here; recjax train --data=synthetic also has Zipf ids.": {
        "data-trace-file": "./input/dist_emb_j.log",
        "data-trace-enable-padding": False,
        "rand-data-dist": "uniform",
        "rand-data-min": 0.0,
        "rand-data-max": 1.0,
        "rand-data-mu": -1.0,
        "rand-data-sigma": 1.0,
    },
    "Use --save-model and then recjax export.": {
        "save-onnx": False,
        "quantize-mlp-with-bit": 32,
        "quantize-emb-with-bit": 32,
    },
    "Start one process, which uses every device of its host.": {
        "local_rank": -1,
        "dist-backend": "",
    },
    "Use --tpu-model-parallel-group-len=1.": {"tpu-data-parallel": False},
    "Use --print-config and set train.microbatches.": {"mlperf-grad-accum-iter": 1},
    "TensorBoard events go to the folder of --save-model.": {
        "tensor-board-filename": "run_kaggle_pt"
    },
    "Remove it.": {
        "activation-function": "relu",
        "weighted-pooling": "",
        "data-sub-sample-rate": 0.0,
        "sync-dense-params": True,
        "pred-threshold": 0.5,
        "print-precision": 5,
        "debug-mode": False,
        "enable-profiling": False,
        "plot-compute-graph": False,
    },
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add(self, name: str, kind: Any, default: Any, help: str) -> None:
        options: dict[str, Any] = {"choices": kind} if isinstance(kind, tuple) else {"type": kind}
        if isinstance(default, bool):
            options = {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
        elif "type" in options:
            options["metavar"] = "VALUE"
        self.add_argument(f"--{name}", dest=_dest(name), default=default, help=help, **options)


def parse_flags(argv: Sequence[str], description: str | None = None) -> Flags:
    """Returns the flags, under argparse's names for them.

    Raises:
        InputError: Naming a flag that is unknown, not implemented, or at odds with another.
    """
    as_written = argparse.RawDescriptionHelpFormatter
    parser = _Parser("recjax dlrm", "recjax dlrm [FLAGS]", description, formatter_class=as_written)
    for name, (kind, default, help) in _IMPLEMENTED.items():
        parser.add(name, kind, default, f"{help} [{_show(default)}]" if default else help)
    for group in _NOT_IMPLEMENTED.values():
        for name, default in group.items():
            parser.add(name, type(default), default, argparse.SUPPRESS)
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        name, known = unknown[0].partition("=")[0], [f"--{name}" for name in _IMPLEMENTED]
        raise InputError(f"DLRM has no flag {name!r}. {suggest(name, known)}")
    for cure, group in _NOT_IMPLEMENTED.items():
        for name, default in group.items():
            if (value := getattr(flags, _dest(name))) != default:
                given = f"--{name}" if value is True else f"--{name}={value}"
                raise InputError(f"{given} is not implemented. {cure}")
    for problem in _conflicts(flags):
        raise InputError(problem)
    return flags


def idle_flags(flags: Flags) -> Iterator[str]:
    """Yields a sentence for each flag that is set but cannot change this run."""
    reasons = dict.fromkeys(["num-workers", "test-num-workers"], "rows are always read ahead")
    reasons["memory-map"] = "rows are always streamed"
    reasons["dataset-multiprocessing"] = "files are parsed in threads"
    if flags.data_generation == "random":
        names = ["raw-data-file", "processed-data-file", "max-ind-range"]
        reasons |= dict.fromkeys(names, "the data is random; see --data-generation")
    else:
        reasons |= dict.fromkeys(["arch-embedding-size", "data-size"], "the data decides it")
        if flags.arch_mlp_bot[0] != 13:
            yield f"--arch-mlp-bot starts with {flags.arch_mlp_bot[0]}; Kaggle's 13 is used."
        if flags.num_indices_per_lookup != 1:
            reasons["num-indices-per-lookup"] = "Kaggle has one id per lookup"
    if flags.num_batches:
        reasons["data-size"] = "--num-batches replaces it"
    if flags.loss_function != "wbce":
        reasons["loss-weights"] = "it needs --loss-function=wbce"
    if flags.arch_interaction_op != "dot":
        reasons["arch-interaction-itself"] = "it needs --arch-interaction-op=dot"
    if not flags.use_tpu:
        names = ["tpu-cores", "tpu-model-parallel-group-len"]
        reasons |= dict.fromkeys(names, "it needs --use-tpu")
    thresholds = ["mlperf-acc-threshold", "mlperf-auc-threshold"]
    if not flags.mlperf_logging:
        reasons |= dict.fromkeys(thresholds, "it needs --mlperf-logging")
    if not runs_tests(flags):
        names = ["test-mini-batch-size", "mlperf-logging", *thresholds]
        reasons |= dict.fromkeys(names, "it needs --test-freq")
    for name, reason in reasons.items():
        if getattr(flags, _dest(name)) != _IMPLEMENTED[name][1]:
            yield f"--{name} has no effect: {reason}."


def runs_tests(flags: Flags) -> bool:
    return flags.test_freq > 0 or flags.inference_only


def _conflicts(flags: Flags) -> Iterator[str]:
    if flags.use_tpu and flags.use_gpu:
        yield "Give --use-tpu or --use-gpu, not both."
    group = flags.tpu_model_parallel_group_len
    if flags.use_tpu and flags.tpu_cores % group:
        yield f"--tpu-model-parallel-group-len={group} must divide --tpu-cores={flags.tpu_cores}."
    if flags.data_generation == "dataset" and not (
        flags.raw_data_file or flags.processed_data_file
    ):
        yield "--data-generation=dataset needs --raw-data-file or --processed-data-file."
    if len(flags.arch_mlp_bot) < 2:
        yield "--arch-mlp-bot needs the input's width and at least one layer, such as 13-16."
    if flags.arch_mlp_bot[-1] != flags.arch_sparse_feature_size:
        yield (
            f"--arch-mlp-bot={_show(flags.arch_mlp_bot)} must end in "
            f"--arch-sparse-feature-size={flags.arch_sparse_feature_size}."
        )
    if flags.arch_mlp_top[-1] != 1:
        yield f"--arch-mlp-top={_show(flags.arch_mlp_top)} must end in 1."
    if len(flags.loss_weights) != 2:
        yield "--loss-weights needs two weights, for labels 0 and 1, such as 1.0-3.0."
    if flags.lr_decay_start_step < flags.lr_num_warmup_steps:
        yield (
            f"--lr-decay-start-step={flags.lr_decay_start_step} must be at least "
            f"--lr-num-warmup-steps={flags.lr_num_warmup_steps}."
        )
    if flags.inference_only and flags.save_model:
        yield "--inference-only trains nothing for --save-model; to convert, use recjax import."


def _dest(name: str) -> str:
    return name.replace("-", "_")


def _show(value: Any) -> str:
    return "-".join(map(str, value)) if isinstance(value, list) else str(value)
