"""Does what DLRM would with its flags: picks devices, finds the data, trains and tests."""

import contextlib
import dataclasses
import pathlib
import shlex
import sys
import tempfile

import jax
import jax.extend

from recjax.compat.dlrm import kaggle
from recjax.compat.dlrm.flags import Flags, idle_flags, runs_tests
from recjax.compat.dlrm.log import DLRMLog
from recjax.compat.dlrm.settings import Epoch, to_settings
from recjax.compat.importing import export_weights
from recjax.compat.state_dicts import StateDict, load_state_dict
from recjax.compat.toml_text import to_toml
from recjax.compat.weight_files import read_state_dict
from recjax.config.loading import config_from_dict
from recjax.data import PreparedData, prepare
from recjax.errors import InputError
from recjax.training.loop import train
from recjax.training.observers import Observer
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir


def run(flags: Flags) -> None:
    """Prints DLRM's log, or the config, to standard output, and remarks to standard error."""
    for sentence in idle_flags(flags):
        _remark(sentence)
    if pathlib.Path(flags.save_model).is_file():
        raise InputError(
            f"--save-model names a work folder here, and {flags.save_model} is a file."
        )
    if not flags.print_config:
        if flags.load_model and not Workdir(flags.load_model).path.exists():
            raise InputError(f"--load-model={flags.load_model} names no file or work folder.")
        print(_start_devices(flags), flush=True)
    rows = _open_kaggle(flags) if flags.data_generation == "dataset" else None
    epoch, settings = Epoch.of(flags, rows), to_settings(flags, rows)
    config = config_from_dict(settings, source="the config of these flags")
    source = str(rows.path) if rows else "synthetic"
    # Within one epoch, the number of steps alone leaves rows out.
    is_cut = rows is not None and flags.nepochs > 1 and epoch.num_rows < rows.train_rows
    if flags.print_config:
        print(to_toml(settings, _header(flags, source, is_cut)))
        return

    log = DLRMLog(flags, epoch, config.loss)
    observers = [_InitialWeights(flags.load_model), log] if flags.load_model else [log]
    with contextlib.ExitStack() as stack:
        workdir = flags.save_model or stack.enter_context(tempfile.TemporaryDirectory())
        data = prepare(config.data, source, Workdir(workdir).data_cache, seed=config.seed)
        data = dataclasses.replace(
            data,
            train=data.train.head(epoch.num_rows) if is_cut else data.train,
            eval=data.eval if runs_tests(flags) else None,
        )
        jax.monitoring.register_event_duration_secs_listener(log.on_duration)
        stack.callback(jax.monitoring.unregister_event_duration_listener, log.on_duration)
        train(config, data, workdir, observers=observers, save=bool(flags.save_model))
    if flags.save_model:
        print(f"Saving model to {flags.save_model}")


class _InitialWeights(Observer):
    """Starts a run from a state dict or a work folder's weights. A resumed run keeps its own."""

    def __init__(self, path: str) -> None:
        self._path = path

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        if step == 0:
            print(f"Loading saved model {self._path}", flush=True)
            if Workdir(self._path).path.is_dir():
                weights = StateDict.of(export_weights(self._path, layout="dlrm"))
            else:
                weights = read_state_dict(self._path)
            load_state_dict(state.embed, state.model, weights)


def _start_devices(flags: Flags) -> str:
    """Starts JAX on the devices that the flags ask for, and returns a line that names them."""
    if flags.use_tpu:
        jax.config.update("jax_num_cpu_devices", flags.tpu_cores)
    elif not flags.use_gpu:
        jax.config.update("jax_platforms", "cpu")
    wanted = "tpu" if flags.use_tpu else "gpu" if flags.use_gpu else "cpu"
    if jax.default_backend() not in (wanted, "cpu"):
        jax.extend.backend.clear_backends()
        jax.config.update("jax_platforms", "cpu")
    count = jax.device_count()
    if jax.default_backend() != wanted:
        return f"No {wanted.upper()} found. Using {count} CPU device(s)..."
    if jax.process_count() > 1:
        raise InputError("recjax dlrm runs on one host. Use --print-config and recjax launch.")
    if flags.use_tpu and count != flags.tpu_cores:
        raise InputError(
            f"--tpu-cores={flags.tpu_cores}, but this TPU has {count} device(s). Give "
            f"--tpu-cores={count} and a --tpu-model-parallel-group-len that divides it."
        )
    return "Using CPU..." if wanted == "cpu" else f"Using {count} {wanted.upper()}(s)..."


def _open_kaggle(flags: Flags) -> kaggle.Kaggle:
    path = kaggle.processed_path(flags.raw_data_file, flags.processed_data_file)
    # As in DLRM, only a file that is named is trusted to hold the raw file's rows.
    if flags.processed_data_file and path.exists():
        _remark(f"Reading pre-processed data={path}")
    elif flags.raw_data_file:
        _remark(f"Reading raw data={flags.raw_data_file}")
        kaggle.preprocess(flags.raw_data_file, path, max_ind_range=flags.max_ind_range)
        if not flags.processed_data_file:
            _remark(f"To skip that next time, add {shlex.quote(f'--processed-data-file={path}')}")
    else:
        raise InputError(f"There is no file {path}. Give --raw-data-file to make it.")
    return kaggle.open_processed(path, flags.raw_data_file)


def _header(flags: Flags, source: str, is_cut: bool) -> str:
    lines = [f"recjax train --config=THIS_FILE --data={shlex.quote(source)} --workdir=DIR"]
    if is_cut:
        lines.append("It takes as many steps as the flags do, but its epochs leave out no rows.")
    for name in ("load_model", "mlperf_acc_threshold", "mlperf_auc_threshold"):
        if getattr(flags, name):
            lines.append(f"A config has no place for --{name.replace('_', '-')}.")
    return "\n".join(lines)


def _remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
