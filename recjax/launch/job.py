"""The run that the workers are given, and what can be checked before any machine exists."""

import dataclasses
import hashlib
import json
import posixpath

from recjax.config.loading import config_to_dict
from recjax.config.run import RunConfig
from recjax.errors import InputError
from recjax.launch.gcloud import say
from recjax.sharding.hardware import Hardware
from recjax.training.resume.start import check_model
from recjax.training.sizing.fit import require_fit
from recjax.training.state import Blueprint


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `recjax train`, with paths as the workers see them."""

    config: RunConfig
    data: str | None
    workdir: str
    train_flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not _is_shared(self.workdir):
            raise InputError(
                f"--workdir is {self.workdir!r}, which would be on each worker's own disk and be "
                "lost with the slice. Give gs://BUCKET/FOLDER, or a shared mount under /mnt/."
            )
        if self.data is None and not self.config.data.synthetic.planted:
            raise InputError("Name the data with --data=gs://..., or ask for --data=synthetic.")
        for name, path in self._inputs().items():
            if path is not None and not _is_shared(path):
                raise InputError(
                    f"{name} is {path!r}, but the workers cannot see this machine's files. Copy "
                    "it with `gcloud storage cp -r` and give gs://..., or a shared mount under "
                    "/mnt/."
                )
        for flag in self.train_flags:
            name = flag.partition("=")[0]
            if not name.startswith("--") or name in ("--config", "--set", "--data", "--workdir"):
                raise InputError(
                    f"--train_flag is {flag!r}. It takes --name=value, for the flags of `recjax "
                    "train` that `recjax launch` does not have itself."
                )

    @property
    def is_synthetic(self) -> bool:
        return self.data in (None, "synthetic")

    @property
    def config_json(self) -> bytes:
        return json.dumps(config_to_dict(self.config), indent=2).encode()

    @property
    def flags(self) -> list[str]:
        """All flags but `--config`."""
        data = [] if self.data is None else [f"--data={self.data}"]
        return [*data, f"--workdir={self.workdir}", *self.train_flags]

    @property
    def doctor_flags(self) -> list[str]:
        """Those of `flags` that `recjax doctor` takes too."""
        names = "--workdir", "--platform", "--cpu_devices"
        return [flag for flag in self.flags if flag.partition("=")[0] in names]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.config_json + json.dumps(self.flags).encode()).hexdigest()[:16]

    def _inputs(self) -> dict[str, str | None]:
        """Returns the paths that the workers read, by the name of their setting."""
        paths = {"checkpoint.warm_start": self.config.checkpoint.warm_start or None}
        for name, _, value in (flag.partition("=") for flag in self.train_flags):
            if name == "--continue_from":
                paths[name] = value
        if not self.is_synthetic:
            paths["--data"] = self.data
            # A relative one lies beside the data.
            if (eval_data := self.config.data.eval_data or "").startswith(("/", "~")):
                paths["data.eval_data"] = eval_data
        return paths


def check_plan(config: RunConfig, hardware: Hardware, *, is_synthetic: bool = False) -> None:
    """Raises `InputError` if the model is wrong or too large. Says so if its size is unknown."""
    check_model(config)
    try:
        blueprint = Blueprint.stated(config)
    except InputError as error:
        if is_synthetic:
            raise
        say(f"Cannot check that the model fits {hardware.name}. {error}")
        return
    require_fit(blueprint, hardware)
    say(f"At the table sizes that the config states, the model fits {hardware.name}")


def _is_shared(path: str) -> bool:
    return bool(path.partition("://")[2]) or posixpath.normpath(path).startswith("/mnt/")
