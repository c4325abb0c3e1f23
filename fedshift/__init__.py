"""Federated learning under domain shift, on Flower."""

from pathlib import Path as _Path

# In a checkout or a Flower app bundle, common/, datasets/ and the rest lie beside this folder.
# In a wheel they lie inside it. Either way they are imported as fedshift.<folder>.
_here = _Path(__file__).resolve().parent
if not (_here / "common").is_dir():
    __path__.append(str(_here.parent))

from fedshift.api import Run, compare, load, run  # noqa: E402
from fedshift.common.errors import RunError, UserError  # noqa: E402
from fedshift.common.version import VERSION as _VERSION  # noqa: E402

__version__ = _VERSION

__all__ = ["Run", "RunError", "UserError", "compare", "load", "run"]
