"""Train on a Cloud TPU slice.

Usage: recjax launch STEP --name=NAME --zone=ZONE --target=v5e-16 [FLAGS]

  train    All in one: check the fit, create, install, doctor, run, resume, delete.
  create   Create the slice, or replace a preempted one. With --config, check the fit first.
  install  Install the local code on every worker.
  run      Start `recjax train` on every worker, detached.
  status   Print the state of the slice and of each worker.
  logs     Print the run's log.
  stop     Make the run save and exit.
  delete   Delete the slice.

Every step is safe to repeat and takes the same flags. train and run need --config and --workdir.

Example:
  recjax launch train --name=ads --zone=us-east5-a --target=v6e-16 --dry_run \\
      --config=dlrm_kaggle --data=gs://BUCKET/criteo --workdir=gs://BUCKET/runs/ads
"""

import sys
from typing import TYPE_CHECKING

from absl import flags

from recjax.cli import flags as shared
from recjax.cli.commands import train
from recjax.errors import InputError, TransientError, suggest

if TYPE_CHECKING:
    from recjax.launch.slices import Slice

STEPS = ("train", "create", "install", "run", "status", "logs", "stop", "delete")

FLAGS = flags.FlagValues()
flags.DEFINE_string("name", None, "The slice's name.", FLAGS)
flags.DEFINE_string("zone", None, "The slice's zone, such as us-east5-a.", FLAGS)
flags.DEFINE_string("target", None, "The slice's type, such as v5e-16 or tpu7x-32.", FLAGS)
flags.DEFINE_string("project", None, "The Google Cloud project; by default gcloud's.", FLAGS)
flags.DEFINE_bool("spot", False, "Ask for spot capacity, which can be preempted.", FLAGS)
flags.DEFINE_bool("queued", False, "Wait in a queue for capacity (v3 to v6e).", FLAGS)
shared.define_config_flags(FLAGS)
flags.DEFINE_string("data", None, "gs://..., a mount under /mnt/, or 'synthetic'.", FLAGS)
flags.DEFINE_string("workdir", None, "The run's folder: gs://..., or a mount under /mnt/.", FLAGS)
flags.DEFINE_string("source", None, "The checkout to install; by default this code's.", FLAGS)
flags.DEFINE_string("package", None, "Your own code: a folder of modules, or a project.", FLAGS)
flags.DEFINE_integer("coordinator_port", 8476, "Where workers reach the first.", 1, 65535, FLAGS)
flags.DEFINE_bool("doctor", True, "train runs recjax doctor first; --nodoctor does not.", FLAGS)
flags.DEFINE_multi_string("create_flag", [], "One more flag for gcloud's create.", FLAGS)
flags.DEFINE_multi_string("connect_flag", [], "One more flag for gcloud's ssh and scp.", FLAGS)
flags.DEFINE_multi_string("train_flag", [], "One more flag for recjax train.", FLAGS)
flags.DEFINE_integer("max_restarts", 20, "Restarts in a row without progress.", 0, None, FLAGS)
flags.DEFINE_bool("keep", False, "Do not delete the slice at the end of train.", FLAGS)
flags.DEFINE_integer("worker", None, "Whose log to print; by default the longest.", 0, None, FLAGS)
flags.DEFINE_float("poll_interval", 30, "Seconds between looks at the slice.", 0, 3600, FLAGS)
flags.DEFINE_bool("dry_run", False, "Print the gcloud commands and run none.", FLAGS)


def main(argv: list[str]) -> None:
    step = argv[0] if argv and not argv[0].startswith("-") else None
    if step is None and not {"-h", "--help"} & set(argv):
        raise InputError(f"Name the step first: recjax launch {'|'.join(STEPS)} [FLAGS].")
    shared.parse(FLAGS, argv[1:] if step else argv, __doc__)
    if step not in STEPS:
        raise InputError(f"There is no step {step!r}. {suggest(str(step), STEPS)}")
    shared.require(FLAGS, "name", "zone", "target")

    import jax

    from recjax.launch.gcloud import LaunchError

    # Planning must not take the chips of a machine that has some.
    jax.config.update("jax_platforms", "cpu")
    try:
        _take(step, _slice())
    except TransientError:
        raise
    except LaunchError as error:
        sys.exit(f"recjax: {error}")


def _slice() -> "Slice":
    from recjax.launch.compute_engine import ComputeEngineSlice
    from recjax.launch.gcloud import Gcloud
    from recjax.launch.slices import SliceSpec
    from recjax.launch.tpu_api import RUNTIMES, TpuVmSlice
    from recjax.sharding.hardware import Hardware

    spec = SliceSpec(
        name=FLAGS.name,
        zone=FLAGS.zone,
        hardware=Hardware.named(FLAGS.target),
        spot=FLAGS.spot,
        queued=FLAGS.queued,
        coordinator_port=FLAGS.coordinator_port,
        create_flags=tuple(FLAGS.create_flag),
        connect_flags=tuple(FLAGS.connect_flag),
    )
    kind = TpuVmSlice if spec.hardware.name.partition("-")[0] in RUNTIMES else ComputeEngineSlice
    return kind(spec, Gcloud(FLAGS.project, FLAGS.dry_run, FLAGS.poll_interval))


def _take(step: str, slice_: "Slice") -> None:
    from recjax.launch import supervisor, workers
    from recjax.launch.code import pack_code
    from recjax.launch.gcloud import say
    from recjax.launch.job import Job, check_plan
    from recjax.launch.package import Package

    package = Package.at(FLAGS.package) if FLAGS.package else Package()
    sys.path[:0] = package.import_paths
    if step in ("train", "run"):
        shared.require(FLAGS, "config", "workdir")
        job = Job(shared.load_config(FLAGS), FLAGS.data, FLAGS.workdir, tuple(FLAGS.train_flag))
        package.require_classes(job.config)
        # The workers would refuse a wrong flag only once the slice is paid for.
        shared.parse(train.FLAGS, FLAGS.train_flag, train.__doc__)
        check_plan(job.config, slice_.spec.hardware, is_synthetic=job.is_synthetic)
        if FLAGS.spot and not (job.config.checkpoint.every or job.config.checkpoint.every_minutes):
            say("A preemption may lose the whole run. Add --set=checkpoint.every=STEPS")
    if step in ("train", "install", "run"):
        code = pack_code(FLAGS.source, package.contents())
    if step in ("install", "run", "logs", "stop"):
        slice_.require_ready()
    match step:
        case "train":
            launch = supervisor.Supervisor(slice_, code, job, FLAGS.max_restarts, FLAGS.doctor)
            launch.train(keep=FLAGS.keep)
        case "create":
            if FLAGS.config or FLAGS.set:
                check_plan(shared.load_config(FLAGS), slice_.spec.hardware)
            slice_.create()
        case "install":
            workers.install(slice_, code)
        case "run":
            workers.start(slice_, code, job)
        case "status":
            found = slice_.find()
            if FLAGS.dry_run:
                workers.statuses(slice_)
                return
            print(f"{slice_} is {found.state}" if found else f"{slice_} does not exist")
            if found and found.phase == "ready":
                print(workers.describe(workers.statuses(slice_, need_all=False)))
        case "logs":
            if (worker := FLAGS.worker) is None:
                worker = workers.reporting_worker(workers.statuses(slice_, need_all=False))
            sys.stdout.buffer.write(workers.read_log(slice_, worker))
        case "stop":
            workers.stop(slice_)
        case "delete":
            exists = slice_.find() or FLAGS.dry_run
            say(f"Deleting {slice_}" if exists else f"{slice_} does not exist")
            slice_.delete()
