"""A backward pass that calls the graph's nodes itself, since PyTorch's engine asks the driver for streams."""

from collections import Counter, defaultdict

import torch


@torch.no_grad()
def run_backward(
    outputs, gradients, keep_graph, create_graph, inputs, allow_unreachable=True, accumulate_grad=True, **more
):
    (root,) = outputs
    senders = _count_senders(root.grad_fn)
    received = defaultdict(dict, {root.grad_fn: {root.output_nr: gradients[0]}})
    ready, of_leaves = [root.grad_fn], {}
    while ready:
        node = ready.pop()
        given = received.pop(node, {})
        if hasattr(node, "variable") and not accumulate_grad:
            of_leaves[id(node.variable)] = given.get(0)
            continue
        made = _call(node, given)
        for place, (child, slot) in enumerate(node.next_functions):
            if child is None:
                continue
            if made and made[place] is not None:
                wanted = child._input_metadata[slot]
                gradient = made[place].sum_to_size(wanted.shape).to(wanted.dtype)
                earlier = received[child].get(slot)
                received[child][slot] = gradient if earlier is None else earlier + gradient
            senders[child] -= 1
            if not senders[child]:
                ready.append(child)
    return tuple(of_leaves.get(id(leaf)) for leaf in inputs)


def _count_senders(root):
    """For each node, how many edges bring it a gradient."""
    senders, waiting = Counter(), [root]
    while waiting:
        for child, _ in waiting.pop().next_functions:
            if child is not None:
                senders[child] += 1
                if senders[child] == 1:
                    waiting.append(child)
    return senders


def _call(node, given):
    if not given:
        return ()
    made = node(*(given.get(slot) for slot in range(len(node._input_metadata))))
    return made if isinstance(made, tuple) else (made,)
