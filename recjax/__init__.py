"""Recommenders with mesh-sharded embedding tables, on JAX.

`__init__.pyi` lists the public names. They load on first use, so that `recjax --help` does not
wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
