"""Why a client's reply must not be used. Each function returns the reason, or None for a good reply."""

from flwr.app import Message

from fedshift.common.method import Server
from fedshift.common.method.server import read_update
from fedshift.common.wire import WITHHELD, all_finite, mismatch


def no_fault(client: str, reply: Message) -> None:
    return None


def training_fault(server: Server, images: dict[str, int], client: str, reply: Message) -> str | None:
    """`images` is how many each client holds for this stage."""
    metrics = reply.content["metrics"]
    if WITHHELD in metrics:
        count = metrics[WITHHELD]
        return None if isinstance(count, int) and count == images[client] else "it withheld a wrong number of images"
    if not isinstance(metrics.get("loss", 0), int | float):
        return "its loss is not a number"
    update = read_update(reply.content)
    if update.client != client:
        return f"it answered as {update.client!r}"
    if update.examples < 1:
        return "it trained on no images"
    if update.examples > 2**53:
        return "it claims an impossible number of images"
    for name, template in server.expected(client).items():
        if name not in update.records:
            return f"its reply lacks '{name}'"
        if template is not None and (problem := mismatch(update.records[name], template)):
            return f"in its '{name}', {problem}"
    if not all_finite(update.records):
        return "its reply holds NaN or infinity; if training diverged, lower lr or set clip-norm"
    return server.implausible(update)


def scoring_fault(domains: tuple[str, ...], images: dict[str, int], client: str, reply: Message) -> str | None:
    """`images` is how many each client has to score."""
    counts = dict(reply.content.metric_records.get("metrics") or {})
    pairs = [
        (counts.pop(f"correct/{name}", None), counts.pop(f"total/{name}"))
        for name in domains
        if f"total/{name}" in counts
    ]
    totals = [
        total for right, total in pairs if isinstance(right, int) and isinstance(total, int) and 0 <= right <= total > 0
    ]
    if counts or len(totals) < len(pairs) or sum(totals) != images[client]:
        return f"its counts are not those of its {images[client]} images"
    return None
