"""Prepare and cache the data, and show what will be trained. Needs no GPU and no weights."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from lorapipe.cli.options import add_config_arguments
from lorapipe.errors import UserError

if TYPE_CHECKING:
    from lorapipe.dataloader import RowSet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dump", type=Path, metavar="FILE", help="write the training rows, unshuffled, as JSON Lines")
    parser.add_argument(
        "--debug_dataset", type=int, default=2, metavar="N", help="show so many rows of each dataset (default: 2)"
    )


def run(args: argparse.Namespace) -> int:
    from lorapipe.config import load_config

    config, _ = load_config(args.config, overrides=args.overrides)
    inputs = [args.config, *(Path(entry.dataset_path) for entry in (*config.datasets, *config.eval_datasets))]
    if args.dump and args.dump.resolve() in [path.resolve() for path in inputs]:
        raise UserError(f"--dump {args.dump} would overwrite an input of this run. Name another file.")

    from lorapipe.dataloader import PipelineDataLoader, load_tokenizer, prepare_data, print_audit, print_samples
    from lorapipe.distributed.ranks import Ranks

    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, Ranks(), check_objective=False)
    loader = PipelineDataLoader(
        data.train,
        config,
        micro_batches_per_step=config.micro_batches_per_step(replicas=1),
        packed=config.sample_packing,
        share_prefixes=config.share_prefixes,
    )
    if args.dump:
        _dump(data.train, args.dump)
    print_audit(data, loader)
    print_samples(data, tokenizer, args.debug_dataset)
    return 0


def _dump(rows: "RowSet", path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            for row in rows:
                fields: dict[str, object] = {"dataset": row.dataset}
                for side, sequence in zip(("", "rejected_"), row.sequences, strict=False):
                    fields[f"{side}input_ids"] = sequence.input_ids.tolist()
                    fields[f"{side}labels"] = sequence.labels.tolist()
                file.write(json.dumps(fields) + "\n")
    except OSError as error:
        raise UserError(f"--dump {path}: cannot be written ({error.strerror or error}).") from error
