"""Lightning comes as two packages, and each one's `Trainer` accepts only that package's classes."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or "lightning" in sys.modules:
    import lightning.pytorch as pl
elif "pytorch_lightning" in sys.modules or (find_spec("pytorch_lightning") and not find_spec("lightning")):
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["pl"]
