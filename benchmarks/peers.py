"""timm's LARS and LAMB."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace


def timm_optimizers() -> SimpleNamespace:
    # The packages' own __init__ files need torchvision, which these two modules do not.
    for package in ("timm", "timm.optim"):
        sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return SimpleNamespace(
        Lars=import_module("timm.optim.lars").Lars, Lamb=import_module("timm.optim.lamb").Lamb
    )
