"""From an empty cache: one run, a comparison of five folds, and a plain script of transformers and scikit-learn.

Usage: python benchmarks/study_speed.py HAM10000_MANIFEST OUT [PLAIN_IMAGES]       Use an idle machine.
With PLAIN_IMAGES, the plain script takes only that many, and its time is scaled up. Only its features count then.
"""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

FLAMBY = ("split-column=flamby_split", "label-column=flamby_label", "allow=parted-groups")


def timed(out: Path, *words: str) -> float:
    """The command gets a cache of its own, and writes both that and its results into `out`."""
    command = [sys.executable, "-m", "fedshift", *words, "--out", str(out / "results")]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"FEDSHIFT_CACHE": str(out / "cache")})
    seconds = time.perf_counter() - start
    megabytes = sum(512 * path.stat().st_blocks for path in out.rglob("*")) / 1e6
    print(f"{words[0]}: {seconds:.0f} s, and {megabytes:.0f} MB of cache and results", flush=True)
    return seconds


def plain(manifest: Path, images: int | None) -> float:
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from transformers import AutoImageProcessor, AutoModel

    rows = list(csv.DictReader(manifest.read_text(encoding="utf-8").splitlines()))
    used = rows[:images]
    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    start = time.perf_counter()
    features = []
    for first in range(0, len(used), 32):
        pictures = [Image.open(manifest.parent / row["path"]) for row in used[first : first + 32]]
        with torch.inference_mode():
            features.append(network(**processor(pictures, return_tensors="pt")).pooler_output)
    if images is None:
        labels, groups = ([row[key] for row in rows] for key in ("label", "group"))
        model = LogisticRegression(class_weight="balanced", max_iter=1000)
        cross_val_predict(model, torch.cat(features).numpy(), labels, groups=groups, cv=GroupKFold(5))
    return (time.perf_counter() - start) * len(rows) / len(used)


def main(manifest: Path, out: Path, plain_images: int | None) -> None:
    settings = [word for setting in FLAMBY for word in ("--set", setting)]
    data = ("--data", str(manifest))
    run = timed(out / "run", "run", "--method", "fedridge", "--scenario", "cross-silo", *data, *settings)
    compare = timed(out / "compare", "compare", *data)
    script = plain(manifest, plain_images)
    print(f"plain script: {script:.0f} s")
    print(
        f"compare takes {compare / run:.2f} times one run, and is {script / compare:.2f} times as fast as the script."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None)
