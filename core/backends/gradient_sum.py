"""Adds up PyTorch's gradients over several learners, the first of them while the rest are still computed."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from repertory.core.backends.collectives import Connection

_BUCKET_BYTES = 4 << 20  # Below about this, a collective of its own costs more than starting early saves.


class GradientSum:
    """Runs backward passes for some parameters, and leaves in them the gradients of all learners together.

    The parameters are sent in *buckets*, last layers first. Every learner sends the same buckets in the
    same order, whichever gradients its own rows happen to give.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = list(reversed(parameters))
        self._buckets: list[list[Tensor]] = [[]]
        for parameter in self._parameters:
            if sum(each.nbytes for each in self._buckets[-1]) >= _BUCKET_BYTES:
                self._buckets.append([])
            self._buckets[-1].append(parameter)
        self._overlapping = len(self._buckets) > 1

    def __call__(self, connection: Connection, loss: Tensor | None, others: Sequence[Tensor]) -> None:
        """Adds up the gradients of each learner's `loss`, if it has one, and also the `others`, in place."""
        sent: list[tuple[Tensor, Callable[[], None]]] = []
        came_twice = loss is not None and self._backward(connection, loss, sent)
        having = [parameter.grad is not None for parameter in self._parameters]
        flags = self._parameters[0].new_tensor([*having, came_twice], dtype=torch.float32)
        last = [*others, flags]
        for bucket in self._buckets[len(sent) :]:
            sent.append(_send(connection, bucket, last if bucket is self._buckets[-1] else ()))
        for _, wait in sent:
            wait()
        unflatten_into(sent[-1][0][-sum(each.numel() for each in last) :], last)

        if self._overlapping and flags[-1]:  # A gradient grew after it was sent, so all are sent again.
            self._overlapping = False
            self(connection, None, ())
            return
        if not all(having):  # Only then are the flags needed, and reading them makes Python wait for a GPU.
            for parameter, count in zip(self._parameters, flags.tolist(), strict=False):
                if count and parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
        for bucket, (flat, _) in zip(self._buckets, sent, strict=True):
            parts = flat[: sum(each.numel() for each in bucket)].split([each.numel() for each in bucket])
            for parameter, part in zip(bucket, parts, strict=True):
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_dense().copy_(part.view(parameter.shape))

    def _backward(
        self, connection: Connection, loss: Tensor, sent: list[tuple[Tensor, Callable[[], None]]]
    ) -> bool:
        """Runs the backward pass, and sends each bucket but the last as soon as it is complete.

        Returns whether a parameter got a gradient twice, as it can with reentrant checkpointing.
        """
        early = self._buckets[:-1] if self._overlapping else []
        missing = [len(bucket) for bucket in early]
        arrivals: list[int] = []

        def arrived(index: int, parameter: Tensor) -> None:
            arrivals.append(id(parameter))
            missing[index] -= 1
            while len(sent) < len(early) and missing[len(sent)] <= 0:
                sent.append(_send(connection, early[len(sent)], ()))

        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(arrived, index))
            for index, bucket in enumerate(early)
            for parameter in bucket
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        return len(set(arrivals)) < len(arrivals)


def _send(
    connection: Connection, bucket: Sequence[Tensor], others: Sequence[Tensor]
) -> tuple[Tensor, Callable[[], None]]:
    """Starts adding up a bucket's gradients and some other tensors. Returns where, and a way to wait."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in bucket]
    flat = torch.cat([each.detach().reshape(-1) for each in (*gradients, *others)])
    return flat, connection.start_adding(flat)


def unflatten_into(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Fills the tensors, one after another, from the start of `flat`."""
    start = 0
    for tensor in tensors:
        stop = start + tensor.numel()
        tensor.copy_(flat[start:stop].view(tensor.shape))
        start = stop
