"""A run's export, written in this process from weights that are well away from their start."""

import json
import re

import torch

from lorapipe.core.batch import Position
from lorapipe.dataloader import load_tokenizer
from lorapipe.distributed.ranks import Ranks
from lorapipe.models import ModelExport
from lorapipe.saver import ExportedTokenizer
from lorapipe.saver.exports import Exporter, ExportRecord
from lorapipe.saver.model_card import model_card
from tests.support.in_process import WholeModel, make_config


class Trained:
    @torch.no_grad()
    def __init__(self, model, *, stop_token_ids=(258,), tokenizer_in_use=None, **keys):
        self.tokenizer = tokenizer_in_use or load_tokenizer(make_config(model, **keys))
        self.whole = WholeModel(model, tokenizer_size=len(self.tokenizer), **keys)
        self.config = config = self.whole.model.config
        torch.manual_seed(0)
        for parameter in self.whole.parameters.values():
            parameter.add_(0.03 * torch.randn_like(parameter))
        weights = ModelExport(self.whole.model, lambda: iter(self.whole.parameters.items()), Ranks())
        tokenizer = ExportedTokenizer(config, self.tokenizer, Ranks())
        self._exporter = Exporter(weights, tokenizer, list(stop_token_ids), config.save_dtype, Ranks())

    def export(self, folder):
        record = ExportRecord(position=Position(), recipe="", eval_digest="", best_loss=None)
        card = model_card(self.config, Position(), {}, is_adapter=not self.config.full_fine_tune)
        self._exporter.write(folder, record, card)
        return folder

    @torch.no_grad()
    def losses(self, rows):
        return self.whole.losses(rows, window=self.config.attention_window())


def json_of(path):
    return json.loads(path.read_text())


def edit_json(path, without=(), **keys):
    path.write_text(json.dumps({key: each for key, each in json_of(path).items() if key not in without} | keys))


def run_snippet(folder):
    """The names that the model card's code leaves behind."""
    code, names = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], {}
    exec(code.replace("path/to/this/folder", str(folder)), names)
    return names
