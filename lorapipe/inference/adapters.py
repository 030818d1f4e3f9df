"""The config under which a model runs with one adapter, or with none."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorapipe.config import Config
from lorapipe.config.schema.model import ContextKeys, RopeScaling
from lorapipe.core.hub_ids import is_hub_id
from lorapipe.core.model_files import CONFIG
from lorapipe.core.pretrained import read_model_config
from lorapipe.errors import UserError
from lorapipe.models.lora.peft_config import read_lora_config
from lorapipe.models.ops.rope import global_rope_parameters
from lorapipe.saver.resume_policy import weight_fingerprints

logger = logging.getLogger(__name__)


def configs_for(config: Config, adapters: Sequence[Path | None], tokenizer: Any) -> list[Config]:
    """None stands for the base model, which is taken as the first adapter's run found it.

    All of them get the first one's added tokens, since they share its tokenizer.
    """
    changes = {adapter: _changes(config, adapter, tokenizer) for adapter in adapters if adapter}
    first = next(iter(changes.values()), {})
    tokens = {"add_tokens": first.get("add_tokens", config.add_tokens)}
    return [
        config.model_copy(
            update=tokens | changes[adapter] | {"init_adapter": str(adapter.absolute())}
            if adapter
            else first | {"init_adapter": None}
        )
        for adapter in adapters
    ]


def _changes(config: Config, adapter: Path, tokenizer: Any) -> dict[str, Any]:
    """What the adapter's run changed of the model's positions or its vocabulary, and the config does not say."""
    if not (adapter / CONFIG).is_file():
        return {}
    base = read_model_config(config.model, config.revision).get_text_config()
    trained = read_model_config(str(adapter)).get_text_config()
    changes = {} if any(map(config.lookup, ContextKeys.model_fields)) else _context_keys(base, trained)
    if trained.vocab_size > max(base.vocab_size, len(tokenizer)):
        raise UserError(f"{adapter} has added tokens that the tokenizer in use lacks. Name it as the first --adapter.")
    if trained.vocab_size > base.vocab_size and not config.add_tokens:
        changes["add_tokens"] = tuple(tokenizer.convert_ids_to_tokens(range(base.vocab_size, len(tokenizer))))
    return changes


def check_base(config: Config, adapter: Path) -> None:
    """Another model of the same shapes would take the adapter, and give nonsense."""
    named = read_lora_config(adapter).base_model_name_or_path
    if not named or named.casefold() == config.model.casefold():
        return
    theirs, ours = (
        weight_fingerprints(config.model_copy(update={"model": model})).get("model") for model in (named, config.model)
    )
    if theirs and theirs == ours:
        return
    difference = f"The adapter in {adapter} was trained on {named}, and the model here is {config.model}."
    if (theirs and ours) or (not theirs and not ours and is_hub_id(named) and is_hub_id(config.model)):
        raise UserError(
            f"{difference} Set model to the first. If the second is only another copy of it, such as a quantized one, "
            "change base_model_name_or_path in adapter_config.json."
        )
    logger.warning("%s They cannot be compared, and are taken to be the same.", difference)


def _context_keys(base: Any, trained: Any) -> dict[str, Any]:
    """Those that turn one config into the other."""
    before, after = map(global_rope_parameters, (base, trained))
    keys: dict[str, Any] = {"max_position_embeddings": getattr(trained, "max_position_embeddings", None)}
    if after.get("rope_theta") != before.get("rope_theta"):
        keys["rope_theta"] = after["rope_theta"]
    if any(after.get(name) != before.get(name) for name in ("rope_type", "factor", "original_max_position_embeddings")):
        original = after.get("original_max_position_embeddings")
        keys["rope_scaling"] = RopeScaling(
            type=after["rope_type"], factor=after["factor"], original_max_position_embeddings=original
        )
    if any(getattr(base, name, None) != getattr(trained, name, None) for name in ("sliding_window", "layer_types")):
        keys["sliding_window"] = trained.sliding_window
    return keys
