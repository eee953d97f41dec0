"""`python -m activations_cuda [info|plot|explore]`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from .diagnostics import errors, explorer, installation, plot
from .ops.parametric.catalog import MEMBERS
from .ops.pointwise import catalog


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m activations_cuda")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="show versions, and each device's backend (the default)")

    draw = commands.add_parser("plot", help="draw activations and their derivatives")
    draw.add_argument(
        "names", nargs="*", metavar="NAME", help=", ".join({**catalog.TABLE, **MEMBERS})
    )
    draw.add_argument(
        "--span", nargs=2, type=float, metavar=("LOW", "HIGH"), help="range of inputs"
    )
    draw.add_argument("--error", choices=errors.DTYPES, help="draw errors, ours beside PyTorch's")
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    draw.add_argument("--device", choices=devices, default="cpu", help="where errors are measured")

    explore = commands.add_parser("explore", help="write an interactive page that works offline")
    for command, default in (draw, "activations.png"), (explore, "activations.html"):
        command.add_argument(
            "-o", "--output", type=Path, default=default, metavar="FILE", help=f"default: {default}"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.command in (None, "info"):
        print(installation.describe())
        return
    try:
        if args.command == "explore":
            args.output.write_text(explorer.page(), encoding="utf-8")
        else:
            dtype = errors.DTYPES.get(args.error)
            figure = plot(*args.names, span=args.span, error=dtype, device=args.device)
            figure.savefig(args.output, dpi=130, format=args.output.suffix[1:] or "png")
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog} {args.command}: error: {error}\n")
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
