"""Whether a run fits on some hardware and, if not, what it would fit on."""

import contextlib
import dataclasses
import logging
from typing import Any

import jax

from recjax.config.run import RunConfig
from recjax.display import format_bytes
from recjax.embeddings.planning import OFFLOAD_ADVICE
from recjax.errors import InputError
from recjax.sharding.estimate import check_fit, estimate, estimate_hosts
from recjax.sharding.hardware import Hardware, host_memory_bytes
from recjax.sharding.plan import Plan
from recjax.training.state import Blueprint

_log = logging.getLogger(__name__)


def _smallest_fit(blueprint: Blueprint, hardware: Hardware) -> str | None:
    """Names the smallest larger set of the same accelerators that the run fits on."""
    for larger in hardware.larger():
        with contextlib.suppress(InputError):  # A placement by hand may not suit every size.
            if estimate(blueprint.plan(larger)).fits:
                return larger.name
    return None


def require_fit(blueprint: Blueprint, hardware: Hardware) -> None:
    """Raises `InputError`, with the shortfall and the cures, unless the run fits."""
    plan = blueprint.plan(hardware)
    if not estimate(plan).fits:
        check_fit(plan, advise(blueprint.config, plan, _smallest_fit(blueprint, hardware)))
    warn_of_memory(blueprint, plan)


def warn_of_memory(blueprint: Blueprint, plan: Plan) -> None:
    """Warns of what may not fit although the train step does."""
    _warn_of_evaluation(blueprint, plan)
    _warn_of_hosts(blueprint.config, plan)


def _warn_of_evaluation(blueprint: Blueprint, plan: Plan) -> None:
    """Warns if a plain train step, which takes more, would not fit at the evaluation's batch."""
    config, figures, limit = blueprint.config, estimate(plan), plan.hardware.hbm_bytes
    batch_size = config.eval.batch_size or config.train.batch_size
    batch_size = min(batch_size, config.eval.max_rows or batch_size)
    growth = batch_size / plan.batch_size
    # Nothing grows faster than the batch, so most runs need no second plan.
    if (
        not limit
        or (figures.hbm_bytes - figures.table_bytes) * growth <= limit - figures.table_bytes
    ):
        return
    train = dataclasses.replace(config.train, batch_size=batch_size, microbatches=1)
    larger = dataclasses.replace(blueprint, config=dataclasses.replace(config, train=train))
    reserved_bytes = larger.plan(plan.hardware).reserved_bytes
    plain = dataclasses.replace(plan, batch_size=batch_size, microbatches=1, clips=False)
    figures = estimate(dataclasses.replace(plain, reserved_bytes=reserved_bytes))
    if not figures.fits:
        _log.warning(
            "Evaluating %s rows at once may take up to %s of a device, which has %s. "
            "Set eval.batch_size=%d to be safe.",
            f"{batch_size:,}",
            format_bytes(figures.hbm_bytes),
            format_bytes(limit),
            plan.batch_size,
        )


def _warn_of_hosts(config: RunConfig, plan: Plan) -> None:
    """Warns if these hosts cannot hold all stated keys. That is no error: fewer may come."""
    hosts = estimate_hosts(plan)
    if not hosts.key_map_bytes or not plan.hardware.is_present:
        return
    needed = hosts.key_map_bytes + (0 if config.embeddings.offload_dir else hosts.offloaded_bytes)
    if plan.hardware.platform == "cpu":
        needed += plan.hardware.num_devices * estimate(plan).hbm_bytes
    if (per_host := needed // jax.process_count()) > host_memory_bytes():
        _log.warning(
            "Once all stated keys have come, a host needs up to %s of memory, and this one has %s. "
            "Use more hosts, embeddings.max_rows, or for offloaded rows embeddings.offload_dir.",
            format_bytes(per_host),
            format_bytes(host_memory_bytes()),
        )


def advise(config: RunConfig, plan: Plan, smallest_fit: str | None) -> str:
    """Returns what to try when `plan` does not fit."""
    cures = [f"The smallest slice that fits is {smallest_fit}."] if smallest_fit else []
    if plan.data_size > 1 or (config.sharding.model_parallel and not smallest_fit):
        cures.append(
            f"The tables are split over only {plan.model_size} device(s): unset "
            "sharding.model_parallel."
        )
    if config.sharding.strategy != "auto" and plan.model_size > 1:
        cures.append("Try sharding.strategy=auto.")
    if config.embeddings.cache_fraction == "auto":
        cures.append("A smaller train.batch_size leaves more room.")
    else:
        cures.append(OFFLOAD_ADVICE)
    return " ".join(cures)


def describe_fit(blueprint: Blueprint, plan: Plan) -> dict[str, Any]:
    """Returns a plan and its estimate as JSON values."""
    figures, hosts = estimate(plan), estimate_hosts(plan)
    return {
        "target": plan.hardware.name,
        "devices": plan.hardware.num_devices,
        "mesh": {"data": plan.data_size, "model": plan.model_size},
        "fits": figures.fits,
        "hbm_bytes_per_device": figures.hbm_bytes,
        "hbm_limit_bytes": plan.hardware.hbm_bytes,
        "table_bytes_per_device": figures.table_bytes,
        "exchange_bytes_per_device": figures.exchange_bytes,
        "missing_bytes_per_device": figures.missing_bytes,
        "key_map_bytes": hosts.key_map_bytes,
        "offloaded_bytes": hosts.offloaded_bytes,
        "smallest_fit": None if figures.fits else _smallest_fit(blueprint, plan.hardware),
        "tables": [
            {
                "name": placement.table.name,
                "rows": placement.table.num_rows,
                "dim": placement.table.width,
                "bytes": placement.table.num_bytes,
                "placement": placement.kind,
                "positions": placement.positions,
                "exchange": placement.exchange,
                "reason": placement.reason,
            }
            for placement in plan.placements
        ],
    }
