"""Check that this machine or slice can train, and say what to do if it cannot.

Usage: recjax doctor [--config=NAME|FILE] [--set KEY=VALUE]... [--workdir=DIR]

Run it on every host. With a config, the kernels are checked at its widths and with its optimizers.
The exit status is 0 if all is well, 2 after a lasting fault, and 75 after one that may pass.

Example:
  recjax doctor --config=dlrm_kaggle --workdir=runs/ads
"""

import json
from collections.abc import Callable

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError, TransientError

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
shared.define_device_flags(FLAGS)
shared.define_host_flags(FLAGS)
flags.DEFINE_string("workdir", None, "A run's folder, to try writing to.", FLAGS)
flags.DEFINE_float(
    "stall_timeout", 300, "Seconds that a check on the devices may take.", 1, 10**6, FLAGS
)


class _Report:
    """Prints each check's outcome as it comes, and keeps the failures."""

    def __init__(self) -> None:
        self._failures: list[tuple[str, Exception]] = []

    def check(self, name: str, call: Callable[[], str]) -> bool:
        """Runs a check, and returns whether it passed."""
        return self._note(name, _outcome(call))

    def require(self, name: str, call: Callable[[], str]) -> None:
        """Runs a check without which no other can run."""
        if not self.check(name, call):
            self.finish()

    def check_together(self, name: str, call: Callable[[], str]) -> bool:
        """Runs a check on every host, within the time limit, and returns whether all passed."""
        import jax

        from recjax.sharding.waiting import wait_for

        advice = "If it is only slow, raise --stall_timeout."
        if jax.process_count() > 1:
            advice = f"If another host has stopped, read its output. {advice}"
        try:
            outcome = wait_for(
                lambda: _shared(_outcome(call)),
                FLAGS.stall_timeout,
                f"the {name} check",
                lambda: advice,
            )
        except (TransientError, RuntimeError, ValueError) as error:  # The hosts have lost touch.
            self._note(name, TransientError(str(error)))
            self.finish()
            raise
        return self._note(name, outcome)

    def finish(self) -> None:
        """Raises an error with all failures, which is lasting if one of them is."""
        if self._failures:
            may_pass = all(isinstance(error, TransientError) for _, error in self._failures)
            lines = (f"The {name} check failed. {error}" for name, error in self._failures)
            raise (TransientError if may_pass else InputError)("\n".join(lines))

    def _note(self, name: str, outcome: str | Exception) -> bool:
        if isinstance(outcome, Exception):
            self._failures.append((name, outcome))
            print(f"FAILED  {name}", flush=True)
            return False
        print(f"ok      {name:<13}{outcome}", flush=True)
        return True


def _outcome(call: Callable[[], str]) -> str | Exception:
    try:
        return call()
    except (InputError, OSError, TransientError) as error:
        return error
    except Exception as error:  # Compilers and drivers raise all kinds.
        from recjax.doctor.devices import may_pass
        from recjax.embeddings.kernels.trial import describe_failure

        if may_pass(found := describe_failure(error)):
            return TransientError(f"{found}. That may pass, so try again.")
        return InputError(f"{found}. Try another version of JAX, or another machine.")


def _shared(outcome: str | Exception) -> str | Exception:
    """Returns this host's outcome, or another's if that is worse, so that all end alike."""
    from recjax.sharding.hosts import gather_texts

    severity = 0 if isinstance(outcome, str) else 1 if isinstance(outcome, TransientError) else 2
    outcomes = [json.loads(text) for text in gather_texts(json.dumps([severity, str(outcome)]))]
    host = max(range(len(outcomes)), key=lambda index: outcomes[index][0])
    worst, message = outcomes[host]
    if worst == severity:
        return outcome
    return (TransientError if worst == 1 else InputError)(f"On host {host}: {message}")


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    from recjax.doctor import installation

    report = _Report()
    report.require("imports", installation.check_imports)
    config = shared.load_config(FLAGS) if FLAGS.config or FLAGS.set else None

    import jax

    from recjax.config.loading import config_to_dict
    from recjax.doctor import devices
    from recjax.doctor.workdir import check_workdir
    from recjax.sharding.hosts import check_agreement

    def start() -> str:
        shared.start_devices(FLAGS)
        return f"this is host {jax.process_index()} of {jax.process_count()}"

    def agree() -> str:
        check_agreement(
            versions=installation.describe_versions(),
            config=json.dumps(config and config_to_dict(config), sort_keys=True),
            workdir=FLAGS.workdir or "",
        )
        return "all hosts have the same versions, config and work folder"

    if not report.check("start", start):
        report.check("versions", installation.check_versions)  # They may be the cause.
        report.finish()
    report.check_together("collectives", devices.check_collectives)
    report.check_together("versions", installation.check_versions)
    report.check_together("devices", devices.check_devices)
    if jax.process_count() == 1 or report.check_together("hosts", agree):
        tried = config or devices.small_config()
        if report.check_together("kernels", lambda: devices.check_kernels(tried)):
            report.check_together("step", lambda: devices.check_step(tried.embeddings.kernel))
        if FLAGS.workdir:
            report.check_together("workdir", lambda: check_workdir(FLAGS.workdir))
    # Otherwise JAX would abort the hosts that are still here when the first has gone.
    jax.distributed.shutdown()
    report.finish()
    print("All is well.")
