"""Write docker/requirements.txt: all that the image installs, at the versions in this environment.

Usage, once the tests have passed in that environment: python scripts/pin_versions.py
Then build the image. Its Python is Debian's, which may be too old for a version that a newer one has chosen.
"""

from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Hatchling is there so that fedshift itself installs without a network.
_WANTED = ["fedshift[data,dicom]", "hatchling"]
# The Dockerfile names PyTorch's version. What only PyTorch needs differs between its builds, and follows from that.
_CHOSEN_BY_THE_DOCKERFILE = {"torch", "torchvision"}
_HEADER = "# The image's packages, at tested versions. scripts/pin_versions.py writes this file.\n"


def needed_packages() -> set[str]:
    seen: set[tuple[str, str]] = set()
    waiting = [Requirement(text) for text in _WANTED]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if name in _CHOSEN_BY_THE_DOCKERFILE or (name, extra) in seen:
                continue
            seen.add((name, extra))
            for needed in map(Requirement, requires(name) or []):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    waiting.append(needed)
    return {name for name, _ in seen} - {"fedshift"}


if __name__ == "__main__":
    pins = [f"{name}=={version(name)}\n" for name in sorted(needed_packages())]
    (Path(__file__).parent.parent / "docker/requirements.txt").write_text("".join([_HEADER, *pins]))
