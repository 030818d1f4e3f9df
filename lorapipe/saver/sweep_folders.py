"""The run folders of a sweep. They lie side by side, named by the time that the sweep began and by the variant."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from lorapipe.config import Config
from lorapipe.config.variants import Variant, variants_of
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.saver.resume import Resume, find_resume, has_saved, latest_run
from lorapipe.saver.run_folder import create_run_folder, last_started, list_runs

logger = logging.getLogger(__name__)

_FOLDER_NAME = re.compile(r"(?P<time>\d{8}_\d\d-\d\d-\d\d)_(?P<variant>.+=.+)")


def find_resumes(config: Config, ranks: Ranks, *, will_write: bool = True) -> dict[str, Resume]:
    """What each variant goes on from, by its name. One that has not begun is left out. Collective."""
    if not config.sweep or not config.resume_from_checkpoint:
        resume = find_resume(config, ranks, will_write=will_write)
        return {"": resume} if resume else {}
    variants, resumes = variants_of(config), {}
    for variant, folder in zip(variants, ranks.run_on_rank0(lambda: _begun_folders(config, variants)), strict=True):
        own = variant.config.with_keys({"resume_from_checkpoint": str(folder) if folder else False})
        if resume := find_resume(own, ranks, will_write=will_write):
            resumes[variant.name] = resume
    return resumes


def name_variant_folders(config: Config, resumes: Collection[Resume]) -> dict[str, Path]:
    """By the variant's name, whether or not they exist. Rank 0 alone calls this, once."""
    names = [variant.name for variant in variants_of(config)]
    # The first folder is made now, so that the same sweep started again in this second gets another time.
    one = next((resume.run_folder for resume in resumes), None) or create_run_folder(config.output_dir, f"_{names[0]}")
    return {name: _sibling(one, name) for name in names}


def _begun_folders(config: Config, variants: list[Variant]) -> list[Path | None]:
    one = _one_of_the_sweep(config, variants)
    if one is None:
        logger.warning(f"There is no such sweep to resume in {config.output_dir.resolve()}, so a new one starts.")
    folders = (one and _sibling(one, variant.name) for variant in variants)
    return [folder if folder and last_started(folder) else None for folder in folders]


def _one_of_the_sweep(config: Config, variants: list[Variant]) -> Path | None:
    given, output_dir = config.resume_from_checkpoint, config.output_dir.resolve()
    place = Path(given).resolve() if isinstance(given, str) else output_dir
    if place == output_dir:
        runs = list_runs(output_dir)
        latest = (latest_run([run for run in runs if _variant_in(run) == own.name], own.config) for own in variants)
        # A variant that diverged may have saved nothing, and would then take a later start for its own.
        return max(filter(None, latest), key=lambda run: (has_saved(run), -runs.index(run)), default=None)
    if _variant_in(place) not in {variant.name for variant in variants}:
        raise UserError(
            f"resume_from_checkpoint: {place} is not the folder of one of this sweep's variants. A sweep resumes as a "
            "whole, from each variant's newest checkpoint. To go on with one variant alone, use the config.toml in "
            "its folder."
        )
    if place.parent != output_dir:
        raise UserError(f"resume_from_checkpoint: a sweep goes on where it is. Set output_dir = '{place.parent}'.")
    return place


def _variant_in(folder: Path) -> str | None:
    match = _FOLDER_NAME.fullmatch(folder.name)
    return match and match["variant"]


def _sibling(folder: Path, variant: str) -> Path:
    return folder.with_name(_FOLDER_NAME.sub(r"\g<time>_", folder.name) + variant)
