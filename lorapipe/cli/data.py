"""Prepare and cache the data, and show what will be trained. Needs no GPU and no weights."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from lorapipe.cli.imports import without_garbage_collection
from lorapipe.cli.options import add_config_arguments
from lorapipe.errors import UserError

if TYPE_CHECKING:
    from lorapipe.config import Config
    from lorapipe.dataloader import PipelineDataLoader, PreparedData, RowSet

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dump", type=Path, metavar="FILE", help="write the training rows, unshuffled, as JSON Lines")
    parser.add_argument(
        "--debug_dataset", type=int, default=2, metavar="N", help="show so many rows of each dataset (default: 2)"
    )


def run(args: argparse.Namespace) -> int:
    from lorapipe.config import load_config

    config, _ = load_config(args.config, overrides=args.overrides)
    entries = (*config.datasets, *config.eval_datasets)
    _refuse_to_overwrite(args.dump, [args.config, *(Path(entry.dataset_path) for entry in entries)])

    from lorapipe.dataloader import load_tokenizer, prepare_data, print_audit, print_samples
    from lorapipe.distributed.ranks import Ranks

    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, Ranks(), check_objective=False)
    if args.dump:
        stores = [selection.store for rows in (data.train, *data.evals.values()) for selection in rows.selections]
        _refuse_to_overwrite(args.dump, [path for store in stores for each in store.listings for path in each.read])
        _dump(data.train, args.dump)
    print_audit(data, _loader(config, data, len(tokenizer)))
    print_samples(data, tokenizer, args.debug_dataset)
    return 0


def _refuse_to_overwrite(dump: Path | None, inputs: list[Path]) -> None:
    if dump and dump.resolve() in [path.resolve() for path in inputs]:
        raise UserError(f"--dump {dump} would overwrite an input of this run. Name another file.")


def _loader(config: "Config", data: "PreparedData", tokenizer_size: int) -> "PipelineDataLoader":
    """That of a run on one replica. Whether rows are packed, and share prefixes, is for the model to say."""
    with without_garbage_collection():
        import torch

        from lorapipe.dataloader import PipelineDataLoader
        from lorapipe.distributed.logging_setup import muted
        from lorapipe.models import open_model
        from lorapipe.planner import make_loader

    micro_batches = config.micro_batches_per_step(replicas=1)
    try:
        with muted():  # What it has to say of weights and kernels is not about the data.
            model = open_model(
                config, torch.device("meta"), tokenizer_size=tokenizer_size, longest_sequence=data.longest_sequence
            )
    except UserError as error:
        logger.warning("Training would stop, so the batches below are only those of padded rows: %s", error)
        return PipelineDataLoader(data.train, config, micro_batches_per_step=micro_batches, packed=False)
    if config.sample_packing and not model.packs_rows:
        logger.info("This model cannot take packed rows, so its micro-batches are padded.")
    return make_loader(config, model, data.train, micro_batches)


def _dump(rows: "RowSet", path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            for row in rows:
                fields: dict[str, object] = {"dataset": row.dataset}
                fields |= {"label": row.values["label"]} if "label" in row.values else {}
                for side, sequence in zip(("", "rejected_"), row.sequences, strict=False):
                    fields[f"{side}input_ids"] = sequence.input_ids.tolist()
                    fields[f"{side}labels"] = sequence.labels.tolist()
                file.write(json.dumps(fields) + "\n")
    except OSError as error:
        raise UserError(f"--dump {path}: cannot be written ({error.strerror or error}).") from error
