"""What a run masks, and what each client sends unmasked. It is fixed, and told to all, before the run begins."""

from pydantic import BaseModel

from fedshift.common.text import some


class MaskingPlan(BaseModel, frozen=True):
    tasks: tuple[str, ...] = ()  # what each is about
    masked: dict[str, list[int]] = {}  # stage -> the tasks in which its sums are masked
    unmasked: dict[str, dict[str, list[int]]] = {}  # record -> client -> the tasks in which it goes unmasked
    shares_sums: bool = False  # whether each site gets their total at the end

    def masks(self, stage: str, task: int) -> bool:
        return task in self.masked.get(stage, ())

    def lets_out(self, record: str, client: str, task: int) -> bool:
        return task in self.unmasked.get(record, {}).get(client, ())

    def describe(self, meanings: dict[str, str], client: str | None = None) -> list[str]:
        """For the operator, or for the administrator of one `client`. `meanings` say what the records reveal."""
        lines = [f"Masked: the sums and means of {', '.join(map(repr, self.masked))}."] if self.masked else []
        for record, senders in self.unmasked.items():
            senders = {name: when for name, when in senders.items() if client in (None, name)}
            when = sorted({task for each in senders.values() for task in each})
            if senders:
                part = (
                    f", in the task of {some([self.tasks[task] for task in when], 10)}"
                    if len(when) < len(self.tasks)
                    else ""
                )
                lines.append(f"Not masked: '{record}' from {some(senders, 10)}{part}. That is {meanings[record]}.")
        if self.shares_sums:
            lines.append("Each site gets the total of the sums at the end. Less its own, that is the others' total.")
        return lines
