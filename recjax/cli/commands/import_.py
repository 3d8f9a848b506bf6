"""Make a work folder from the weights of DLRM, TorchRec or HugeCTR.

Usage: recjax import --weights=FILE --workdir=DIR [--config=NAME|FILE] [--set KEY=VALUE]...
       recjax import --weights=FILE --print_config
       recjax import --weights=FOLDER... --workdir=DIR --config=NAME|FILE [--slot_size_array=N,N]

Example:
  recjax import --weights=dlrm.pt --workdir=runs/imported
"""

import shlex

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
shared.define_device_flags(FLAGS)
flags.DEFINE_multi_string(
    "weights", [], "A .pt, .npz or .safetensors state dict, or each of HugeCTR's folders.", FLAGS
)
flags.DEFINE_string("workdir", None, "A new folder for the model.", FLAGS)
flags.DEFINE_string(
    "data", None, "The rows to train on next; they settle how rows are read.", FLAGS
)
flags.DEFINE_list(
    "slot_size_array", None, "As HugeCTR's reader had it; by default the vocabulary sizes.", FLAGS
)
flags.DEFINE_bool("print_config", False, "Print the config of a state dict, and stop.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "weights")
    if FLAGS.print_config:
        for name in ("config", "workdir", "data", "slot_size_array"):
            if FLAGS[name].present:
                raise InputError(f"--print_config imports nothing, so it does not take --{name}.")
        from recjax.compat.importing import describe_weights

        print(describe_weights(FLAGS.weights, FLAGS.set))
        return
    shared.require(FLAGS, "workdir")
    sizes = FLAGS.slot_size_array
    if sizes and not all(size.isdecimal() for size in sizes):
        raise InputError(f"--slot_size_array takes whole numbers, such as 100,20,3; got {sizes}.")
    shared.start_devices(FLAGS)

    from recjax.compat.importing import import_weights

    summary = import_weights(
        FLAGS.weights,
        FLAGS.workdir,
        config=FLAGS.config,
        overrides=FLAGS.set,
        data=FLAGS.data,
        slot_size_array=sizes and [int(size) for size in sizes],
    )
    print(summary)
    paths = f"--config={FLAGS.workdir}/config.json", f"--workdir={FLAGS.workdir}"
    print("To train on: recjax train", shlex.join([*paths, f"--data={FLAGS.data or 'PATH'}"]))
