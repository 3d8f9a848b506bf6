"""The flags that several commands share, and parsing them."""

import re
from typing import TYPE_CHECKING

from absl import flags

from recjax.errors import InputError, TransientError
from recjax.user_cache import cache_folder

if TYPE_CHECKING:
    from recjax.config.run import RunConfig
    from recjax.training.workdir import Step

DATA_HELP = "A raw file, a folder, a glob, the output of preprocess, or 'synthetic'."
_ONE_SETTING = "A setting of the config is given as --set KEY=VALUE, with a --set for each."
# What JAX and its plugins say when a platform, its library or its hardware is not there at all.
_ABSENT = re.compile(
    r"known backends|Failed to open \S*libtpu|No \w+ device found|No visible GPU|PJRT.*version"
    r"|CUDA_ERROR_NO_DEVICE|driver version is insufficient",
    re.IGNORECASE,
)


def parse(values: flags.FlagValues, argv: list[str], usage: str | None) -> None:
    """Fills `values` from `argv`, or for `--help` prints `usage` and the flags and exits."""
    if "--help" in argv or "-h" in argv:
        print(usage)
        for name in sorted(values):
            default = values[name].default
            suffix = f" (default: {default})" if default not in (None, [], False) else ""
            print(flags.text_wrap(f"--{name}: {_help(values[name])}{suffix}", 100, "      ", "  "))
        raise SystemExit(0)
    values.unparse_flags()
    try:
        extra = values(["recjax", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        is_setting = "set" in values and "Did you mean" not in str(error)
        raise InputError(f"{error}. {_ONE_SETTING}" if is_setting else str(error)) from error
    except flags.Error as error:
        raise InputError(str(error)) from error
    if extra:
        is_setting = "=" in extra[0] and "set" in values
        hint = _ONE_SETTING if is_setting else "Flags look like --name=value; quote a glob."
        raise InputError(f"Unexpected argument {extra[0]!r}. {hint}")
    for name in values:
        # So an unset shell variable does not stand for the default.
        if values[name].present and values[name].value == "":
            raise InputError(f"--{name} is empty: {_help(values[name])}")
        # absl would keep the last, and so leave out the other rows.
        if name in ("data", "input") and values[name].present > 1:
            raise InputError(f"--{name} is given twice. For several files give a folder or a glob.")


def require(values: flags.FlagValues, *names: str) -> None:
    for name in names:
        if not values[name].value:
            raise InputError(f"--{name} is required: {_help(values[name])}")


def _help(flag: flags.Flag) -> str:
    # absl appends a line to the help of a flag that can be repeated.
    text, repeats, _ = (flag.help or "").partition(";\n")
    return f"{text} It can be repeated." if repeats else text


def define_config_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "config", None, "A built-in config's name, such as demo, or a TOML file.", values
    )
    flags.DEFINE_multi_string("set", [], "KEY=VALUE, replacing a setting of the config.", values)


def load_config(values: flags.FlagValues) -> "RunConfig":
    require(values, "config")
    from recjax.config import loading

    return loading.load_config(values.config, values.set)


def define_step_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "step", None, "The checkpoint: a number or 'best'; by default the latest.", values
    )


def step(values: flags.FlagValues) -> "Step":
    if values.step in (None, "best"):
        return values.step
    if not values.step.isdecimal():
        raise InputError(f"--step takes a number or 'best'; got {values.step!r}.")
    return int(values.step)


def define_device_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_integer(
        "cpu_devices", None, "Run on this many simulated CPU devices.", 1, flag_values=values
    )
    flags.DEFINE_string("platform", None, "cpu, cuda, tpu, or any PJRT plugin's name.", values)


def define_host_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "coordinator", None, "HOST:PORT of process 0. Not needed on TPU pods or Slurm.", values
    )
    flags.DEFINE_integer("num_processes", None, "The number of processes.", 1, flag_values=values)
    flags.DEFINE_integer("process_id", None, "This process's number.", 0, flag_values=values)
    flags.DEFINE_float(
        "join_timeout", 300, "Seconds to wait for the other hosts to join.", 1, 10**6, values
    )


def start_devices(values: flags.FlagValues, *, cache_programs: bool = True) -> None:
    """Starts JAX as the device flags, and the host flags if the command has them, say.

    Args:
        cache_programs: Keeps compiled programs for later commands, unless the user has set
            `JAX_COMPILATION_CACHE_DIR`.

    Raises:
        InputError: The platform is unknown, or this machine lacks it.
        TransientError: The hosts did not join, or the devices are there and did not start.
    """
    import jax

    from recjax.sharding.hosts import join_hosts
    from recjax.sharding.waiting import wait_for

    if cache_programs and jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    platform = values.platform
    if values.cpu_devices:
        if platform not in (None, "cpu"):
            raise InputError(f"--cpu_devices cannot go with --platform={platform}.")
        platform = "cpu"
        jax.config.update("jax_num_cpu_devices", values.cpu_devices)
    if platform:
        jax.config.update("jax_platforms", platform)
    if "coordinator" in values:
        join_hosts(
            values.coordinator,
            values.num_processes,
            values.process_id,
            timeout_s=values.join_timeout,
        )
    if "coordinator" in values and jax.distributed.is_initialized():
        advice = "They start together with those of every other host; read those hosts' output."
        wait_for(_start_backend, values.join_timeout, "the devices to start", lambda: advice)
    else:
        _start_backend()
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # CPU hosts hang in a collective when they take its program from the cache.
        jax.config.update("jax_enable_compilation_cache", False)
        # They also hang when their programs name source files in different folders.
        jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")


def _start_backend() -> None:
    import jax

    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:
        # JAX passes over `cuda` on a machine without a GPU, and then asserts that it has a backend.
        is_absent = isinstance(error, AssertionError) or _ABSENT.search(str(error))
        cause = str(error) or f"this machine has no {jax.config.jax_platforms} device"
        if is_absent:
            raise InputError(
                f"JAX cannot start its devices: {cause}\nCheck --platform and JAX_PLATFORMS. A TPU "
                "needs recjax's tpu extra, and an NVIDIA GPU its cuda extra."
            ) from error
        raise TransientError(
            f"JAX cannot start its devices: {cause}\nThat may pass. If another process has them, "
            "such as an earlier run or a notebook, end it or wait for it, and try again."
        ) from error
