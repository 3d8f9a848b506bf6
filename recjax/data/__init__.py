"""Files to batches."""

import lazy_loader

# Names load when they are first used, so that a predictor loads no preprocessing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
