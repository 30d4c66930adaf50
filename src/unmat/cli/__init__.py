"""The ``unmat`` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="unmat", description="GPU operators that never build the big matrix."
    )
    parser.add_argument("--version", action="version", version=f"unmat {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    match = commands.add_parser(
        "match",
        help="find the best matching",
        description="Match two sets of vectors, or the rows and columns of a cost matrix, at the least total "
        "cost. With no files, run a demonstration.",
        epilog="Files are CSV or TSV (also gzipped), .npy or .safetensors; - is the standard input. "
        "Pick one tensor out of several with FILE:NAME.",
    )
    match.add_argument("a", nargs="?", metavar="A", help="vectors [N, D]")
    match.add_argument("b", nargs="?", metavar="B", help="vectors [M, D]")
    match.add_argument("--costs", metavar="FILE", help="a cost matrix [N, M], in place of A and B")
    # These abbreviations of it were valid before other flags began with the same letters.
    match.add_argument("--c", "--co", "--cos", "--cost", dest="costs", help=argparse.SUPPRESS)
    match.add_argument(
        "--edges", metavar="FILE", help="a table of row id, column id and cost, in their place"
    )
    match.add_argument("--id", metavar="COLUMN", help="the column of a table that holds its rows' ids")
    match.add_argument(
        "--columns", metavar="A,B,..", help="the columns of a table to read; default: all others"
    )
    match.add_argument(
        "--cost-limit", type=float, metavar="X", help="leave a pair unmatched unless it beats X"
    )
    match.add_argument("--capacity", type=int, metavar="N", help="let each column take up to N rows")
    match.add_argument("--per-row", type=int, metavar="N", help="give each row N distinct columns")
    match.add_argument(
        "--metric", choices=("sqeuclidean", "euclidean", "cosine", "dot"), help="default: sqeuclidean"
    )
    match.add_argument("--maximize", action="store_true", help="find the greatest total, as for dot products")
    match.add_argument("--output", metavar="CSV", help="write the pairs here, as row,column,cost")
    match.add_argument("--device", help="such as cpu or cuda:1; default: the GPU, if there is one")
    quantize = commands.add_parser(
        "quantize",
        help="store a language model's weights in a few bits",
        description="Quantise a Transformers language model, on the GPU if there is one, and save it.",
    )
    quantize.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    quantize.add_argument("out", metavar="OUT", help="a new folder")
    quantize.add_argument("--bits", type=int, choices=range(1, 5), default=4, help="default: 4")
    quantize.add_argument("--calibration", metavar="TEXT", help="a UTF-8 file of text like that it will see")
    compiling = commands.add_parser(
        "compile",
        help="compile the usual kernels ahead of time",
        description="Fill the CUDA and Numba caches, so that first calls do not wait for a compiler.",
    )
    about = "a compute capability, such as 90, which needs no GPU; default: those of this machine's GPUs"
    compiling.add_argument("--arch", type=int, action="extend", nargs="+", metavar="SM", help=about)

    commands.add_parser("doctor", help="say what is installed, and which backend each family would use")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    # The commands import PyTorch, which --help should not wait for.
    if arguments.command == "doctor":
        from ._doctor import run_doctor

        return run_doctor()
    if arguments.command == "compile":
        from ._compile import run_compile

        return run_compile(arguments.arch)
    if arguments.command == "quantize":
        from ._quantize import run_quantize

        return run_quantize(arguments)
    from ._match import run_match

    return run_match(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 2 for bad input, 1 if the doctor finds a fault."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # It prints names from the user's files.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(arguments)
        print(end="", flush=True)
        return status
    except BrokenPipeError:  # The reader has gone, as head does. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError) as error:
        print("unmat:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
