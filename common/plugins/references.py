"""Users' own code, named as `my_file.py:name`."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType


def file_of(reference: str) -> str | None:
    """The Python file that a method or a backbone is in, if it names one."""
    file = reference.rpartition(":")[0]
    return file if file.endswith(".py") else None


def load_file(path: Path) -> ModuleType:
    """Import a file under a name of its own, again if it has changed, with its neighbours importable."""
    source = path.read_bytes()
    name = f"fedshift_outside_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
