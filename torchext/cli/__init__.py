"""`python -m torchext`."""

import argparse
import sys
from collections.abc import Sequence

from torchext.cli import check, warm
from torchext.runtime import cache


def _show_cache(clear: bool) -> int:
    limit = cache.limit()
    if clear:
        before = cache.entries()
        cache.shrink_to(0)
        print(f"Removed {len(before) - len(cache.entries())} entries.")
    entries = cache.entries()
    print(f"Folder:  {cache.folder()}")
    print(f"Entries: {len(entries)}")
    print(f"Size:    {sum(each.size for each in entries) / 2**20:.1f} of {limit / 2**20:g} MiB")
    if clear and entries:
        print(f"Could not remove {len(entries)} entries.", file=sys.stderr)
    return int(clear and bool(entries))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torchext")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("check", "print the versions and the GPU, and test each op"),
        ("tune", "time each kernel beside PyTorch's, so that the backend swaps what wins"),
    ):
        commands.add_parser(name, help=summary).add_argument(
            "--gpu", type=int, help="its index; by default the first, if there is one"
        )
    caching = commands.add_parser("cache", help="show the cache of compiled kernels")
    caching.add_argument("--clear", action="store_true", help="remove its entries")
    caching.add_argument(
        "--warm", type=int, nargs="+", metavar="DIM", help="compile attention for these head dims"
    )
    caching.add_argument("--dtypes", nargs="+", choices=warm.DTYPES, default=["bf16"])
    caching.add_argument("--page-size", type=int, help="also for a paged cache")
    caching.add_argument("--training", action="store_true", help="also its backward")
    given = parser.parse_args(arguments)
    try:
        if given.command == "tune":
            from torchext.cli import tune  # which loads Triton and PyTorch's compiler

            return tune.run(given.gpu)
        if given.command == "check":
            return check.run(given.gpu)
        if given.warm and given.clear:
            raise ValueError("give --warm or --clear, but not both")
        if given.warm:
            device = check.chosen_device(None)
            warm.run(device, given.warm, given.dtypes, given.page_size, given.training)
        return _show_cache(given.clear)
    except ValueError as error:
        parser.error(str(error))
