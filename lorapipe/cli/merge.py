"""Merge a LoRA adapter into its base model, and write a standalone Transformers model.

It works one tensor at a time, so it needs no GPU and little memory.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from lorapipe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", type=Path, metavar="ADAPTER_DIR", help="an export of a run, or any PEFT LoRA folder")
    parser.add_argument("out", type=Path, metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument(
        "--base", metavar="MODEL", help="the base model's folder or Hub id (default: the one that the adapter names)"
    )
    parser.add_argument(
        "--dequantized", action="store_true", help="merge into the base as quantization left it for training"
    )
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help="of the merged weights (default: the base model's)"
    )
    parser.add_argument(
        "--rounding",
        choices=("stochastic", "nearest"),
        default="stochastic",
        help="of a sum to half precision; nearest drops every change below half a step (default: %(default)s)",
    )
    parser.add_argument(
        "--max_shard_size",
        type=byte_size,
        default="2GB",
        metavar="SIZE",
        help="of each file of weights; merging takes the memory of about two (default: %(default)s)",
    )


def byte_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if text.upper().endswith("B") and (size := TypeAdapter(ByteSize).validate_python(text)):
            return size
    raise argparse.ArgumentTypeError(f"expected a size above zero with its unit, as in 500MB or 2GB, not '{text}'")


def run(args: argparse.Namespace) -> int:
    from lorapipe.config.sources.export import check_export, is_adapter

    check_export(args.adapter)
    if not is_adapter(args.adapter):
        raise UserError(f"{args.adapter} has no adapter_config.json. It holds a whole model, which needs no merging.")

    import torch

    from lorapipe.merge import merge_adapter

    merge_adapter(
        args.adapter,
        args.out,
        base_location=args.base,
        dequantized=args.dequantized,
        dtype=getattr(torch, args.dtype) if args.dtype else None,
        max_shard_bytes=args.max_shard_size,
        rounding=args.rounding,
    )
    return 0
