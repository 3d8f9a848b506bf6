"""Whether a run fits on some hardware and, if not, what it would fit on."""

import contextlib
from typing import Any

from recjax.config.run import RunConfig
from recjax.embeddings.planning import OFFLOAD_ADVICE
from recjax.errors import InputError
from recjax.sharding.estimate import check_fit, estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.plan import Plan
from recjax.training.state import Blueprint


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
    figures = estimate(plan)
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
