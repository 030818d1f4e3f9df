"""What `lorapipe init` finds out about a model and its data, without loading weights or reading all rows."""

import logging
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from lorapipe.config import Config
from lorapipe.config.schema.data import DatasetEntry
from lorapipe.config.sources.paths import find_local_data
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.escaping import printable
from lorapipe.core.pretrained import read_model_config
from lorapipe.dataloader import load_tokenizer
from lorapipe.dataloader.axolotl import read_axolotl
from lorapipe.dataloader.examples import BadRowError, Conversation, Document, Example, Tokens
from lorapipe.dataloader.formats import RowFormatReader
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean, first_line
from lorapipe.models import check_model

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000
_SHORT_TEXT_CHARACTERS = 20_000  # Documents are joined, and fewer than this may fill only one row.
_HUB_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class ModelFacts:
    context: int | None = None
    lacks_template: bool = False


@dataclass(frozen=True)
class DataFacts:
    is_axolotl: bool = False
    needs_template: bool = False
    has_tools: bool = False
    has_pairs: bool = False
    has_tokens: bool = False
    is_tiny: bool = False
    """There may be only one row, and then none can be held out."""
    unread_columns: tuple[str, ...] = ()
    """The columns of rows that are of no known format."""


def detect_model(model: str) -> ModelFacts:
    """`model` is an absolute path or a Hub id. What more keys in the config can mend is only warned of."""
    if Path(model).is_absolute():
        _check_weights(Path(model))
    elif not _is_on_hub(model, "model"):
        return ModelFacts()
    config = Config(model=model, output_dir=Path(), datasets=(DatasetEntry(dataset_path="."),))
    try:
        model_config = read_model_config(model)
    except UserError as error:
        # Transformers wraps the Hub's error in an OSError.
        if not (error.__cause__ and isinstance(error.__cause__.__cause__, GatedRepoError)):
            raise
        logger.warning("%s is gated, and was not checked. Ask for access on its page, and run `hf auth login`.", model)
        return ModelFacts()
    check_model(config)
    facts = ModelFacts(context=getattr(model_config.get_text_config(), "max_position_embeddings", None))
    try:
        return replace(facts, lacks_template=not load_tokenizer(config).chat_template)
    except UserError as error:
        logger.warning("%s", error)
        return facts


def detect_data(path: str) -> DataFacts:
    """From the first rows. A Hub dataset is only looked up, since reading it may download it all."""
    if not Path(path).is_absolute() and "://" not in path:
        if "/" not in path:  # A Hub dataset has an owner.
            find_local_data(path, [Path.cwd()])
        _is_on_hub(path, "dataset")
        return DataFacts()
    if Path(path).is_fifo():  # What is read from it now would be lost.
        return DataFacts()
    if Path(path).suffix.lower() not in (".yml", ".yaml"):
        return _sample(Source(path))
    file = read_axolotl(DatasetEntry(dataset_path=path))
    sources = file.sources
    chats = [each for each in sources if each.dataset_type in ("chat", "preference")]
    return DataFacts(
        is_axolotl=True,
        needs_template=not file.fallback and any(not each.chat_template for each in chats),
        has_pairs=all(each.dataset_type == "preference" for each in sources),
        has_tokens=all(each.dataset_type == "pretokenized" for each in sources),
    )


def _sample(source: Source) -> DataFacts:
    reader, formats = Reader(source, _SAMPLE_ROWS, cache_folder(None)), RowFormatReader(source)
    if reader.is_megatron:
        return DataFacts()
    examples: list[Example] = []
    faults, columns = [], dict[str, None]()
    for place, value, *_ in islice(reader.records(formats.is_header), _SAMPLE_ROWS):
        try:
            if isinstance(value, BadRowError):
                raise value
            examples.append(formats.read(value)[1])
        except BadRowError as error:
            faults.append(printable(f"{place}: {error}"))
            if isinstance(value, dict) and not formats.is_header(list(value)):
                columns |= dict.fromkeys(value)
    if not examples and not columns:
        raise UserError(faults[0] if faults else "it holds no rows.")
    if faults:
        logger.warning("Mend this before training: %s", faults[0])
    parts = [example[0] for example in examples if example]
    conversations = [part for part in parts if isinstance(part, Conversation)]
    documents = [part.text for part in parts if isinstance(part, Document)]
    is_short_text = sum(map(len, documents)) < _SHORT_TEXT_CHARACTERS
    rows = len(parts) + len(faults)
    return DataFacts(
        # Columns that are still to be mapped most often hold prompts and replies.
        needs_template=bool(conversations) or not examples,
        has_tools=any(part.tools or any("tool_calls" in turn for turn in part.messages) for part in conversations),
        has_pairs=any(len(example) == 2 for example in examples),
        has_tokens=any(isinstance(part, Tokens) for part in parts),
        is_tiny=(is_short_text and rows < _SAMPLE_ROWS) if documents else rows < 2,
        unread_columns=() if examples else tuple(columns),
    )


def _check_weights(folder: Path) -> None:
    names = {path.name for path in folder.glob("*.safetensors")}
    if (folder / "adapter_config.json").is_file() and names <= {"adapter_model.safetensors"}:
        raise UserError("this is an adapter. Give its base model, and set init_adapter to this folder in the config.")
    if not (folder / "config.json").is_file():
        inner = next(folder.glob("*/config.json"), None) or next(folder.glob("snapshots/*/config.json"), None)
        raise UserError("the folder has no config.json." + (f" Did you mean '{inner.parent}'?" if inner else ""))
    if not names:
        logger.warning("%s has no .safetensors weights, so it can only be planned, or trained from_scratch.", folder)


def _is_on_hub(name: str, kind: str) -> bool:
    """False where the Hub gives no answer. A name that it does not have, or that is meant as a path, is refused."""
    path = Path(name)
    neighbours = [other.name for other in path.parent.glob("*")]
    hint = did_you_mean(path.name, neighbours)
    try:
        HfApi().repo_info(name, repo_type=kind, timeout=_HUB_TIMEOUT_SECONDS)
    except GatedRepoError:
        return True
    except RepositoryNotFoundError:
        hint = hint or " If it is private, run `hf auth login`."
        raise UserError(f"no such file or folder, and the Hub has no such {kind}.{hint}") from None
    except Exception as error:  # Those of the HTTP client have no base in common with the Hub's.
        if isinstance(try_to_load_from_cache(name, "config.json", repo_type=kind), str):
            return True
        cause = first_line(error)
        if path.parent.is_dir():
            raise UserError(f"no such file or folder.{hint} As a Hub id, it cannot be looked up: {cause}") from None
        logger.warning("%s is no local path, and was not checked, since the Hub cannot be asked: %s", name, cause)
        return False
    return True
