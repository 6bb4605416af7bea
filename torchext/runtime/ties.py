"""What the installed PyTorch does where a function has no derivative."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch


@functools.cache
def share_of_a_tie(function: str, side: str, by_number: bool) -> float:
    """Measures the share of the gradient for a value at its bound. PyTorch's releases differ."""

    def ask() -> float:
        value = torch.zeros((), requires_grad=True)
        bound = 0.0 if by_number else torch.zeros(())
        # Calling the node spares autograd's threads, which would not survive a fork.
        found = getattr(torch, function)(value, **{side: bound}).grad_fn(torch.ones(()))
        return (found[0] if isinstance(found, tuple) else found).item()

    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes
        return thread.submit(ask).result()
