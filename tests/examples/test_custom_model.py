import pathlib
import runpy

import jax

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def test_the_custom_model_learns(capsys):
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it.
        runpy.run_path(str(EXAMPLES / "custom_model.py"))
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert first > 0.68 and last < 0.05
