"""Which chat template a run trains with: the config's, an Axolotl file's, or the model's own."""

import logging

from lorapipe.config import Config
from lorapipe.dataloader.axolotl import AxolotlFile, read_axolotl
from lorapipe.dataloader.chat.named import FAMILIES, NAMES, template_text
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)

Template = str | dict[str, str] | None
"""A tokenizer may hold several, by name."""


def choose_template(config: Config, own: Template) -> str | None:
    """The text that takes the place of the tokenizer's `own`, if any does."""
    if config.chat_template in FAMILIES:
        _check_family(config.chat_template, own, "chat_template =")
        return None
    if config.chat_template:
        return template_text(config.chat_template)
    trained, evaluated = (
        [(entry.dataset_path, read_axolotl(entry)) for entry in entries if entry.dataset_type == "axolotl"]
        for entries in (config.datasets, config.eval_datasets)
    )
    chosen = _of_axolotl_files([file for _, file in trained], own)
    for path, file in trained + evaluated:
        for name in dict.fromkeys(file.families):
            _check_family(name, chosen or own, f"{path}: chat_template")
    return chosen


def _of_axolotl_files(files: list[AxolotlFile], own: Template) -> str | None:
    """Each source that names a template is written with that. This one is for the others, and for exports."""
    named = [source.chat_template for file in files for source in file.sources if source.chat_template]
    if own and any(file.wants_own_template for file in files):
        if named:
            logger.warning("The Axolotl files name different chat templates. Exports will carry the model's own.")
        return None
    if not own and (fallback := next((file.fallback for file in files if file.fallback), None)):
        if fallback in FAMILIES:
            _check_family(fallback, own, "The fallback chat_template")
        named.insert(0, template_text(fallback))
    if len(set(named)) > 1:
        logger.warning("The Axolotl files name different chat templates. Exports will carry one of them.")
    return named[0] if named else None


def _check_family(name: str, template: Template, place: str) -> None:
    texts = template.values() if isinstance(template, dict) else [template or ""]
    if any(FAMILIES[name] in text for text in texts):
        logger.warning(
            "%s '%s' is Axolotl's copy of a template. The model's own is of that family, and is used instead. "
            "The two may differ in details, such as the default system message.",
            place,
            name,
        )
        return
    cause = f"the model's is of another family, with no {FAMILIES[name]}" if template else "the model has none"
    raise UserError(
        f"{place} '{name}' is not built in. It stands for the model's own template, but {cause}. In the TOML file, "
        f"set chat_template to {', '.join(NAMES)} or a .jinja file, or `tokenizer` to a model that has this template."
    )
