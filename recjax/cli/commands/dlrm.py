"""Run DLRM's own command line, and print its log.

It takes the flags of dlrm_s_pytorch.py and dlrm_tpu_runner.py. Defaults are in brackets.

Example:
  recjax dlrm --arch-embedding-size=1000-1000 --mini-batch-size=128 --num-batches=10
"""

from recjax.compat.dlrm.flags import parse_flags


def main(argv: list[str]) -> None:
    flags = parse_flags(argv, __doc__)

    from recjax.compat.dlrm.run import run

    run(flags)
