"""Preparing data in this process, and reading the result back as text."""

import json
from itertools import groupby

from lorapipe.config import Config
from lorapipe.core.batch import IGNORED
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(question, answer):
    return {"messages": [user(question), reply(answer)]}


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def trained_text(sequence, tokenizer):
    """Each run of trained tokens."""
    runs = groupby(sequence.labels.tolist(), key=lambda label: label != IGNORED)
    return [tokenizer.decode(list(labels)) for is_trained, labels in runs if is_trained]


class Workspace:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.tokenizer = None

    def write(self, name, content):
        """`content` is bytes, text, or the rows of a JSON Lines file."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json_lines(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def entry(self, data, **keys):
        if isinstance(data, list):
            data = self.write(f"rows{len(list(self.folder.glob('rows*')))}.jsonl", data)
        return {"dataset_path": str(data), **keys}

    def config(self, *entries, **keys):
        paths = {"model": str(self.model), "output_dir": self.folder / "runs", "cache_dir": str(self.folder / "cache")}
        return Config(**{**paths, **keys}, datasets=entries)

    def mix(self, *entries, tokenizer=None, **keys):
        config = self.config(*entries, **keys)
        self.tokenizer = tokenizer or load_tokenizer(config)
        return prepare_data(config, self.tokenizer, Ranks())

    def prepare(self, data, **keys):
        return self.mix(self.entry(data, **keys))

    def texts(self, rows):
        return [self.tokenizer.decode(sequence.input_ids) for row in rows for sequence in row.sequences]

    def trained(self, rows):
        return [trained_text(sequence, self.tokenizer) for row in rows for sequence in row.sequences]


def report_of(data):
    return data.train.selections[0].store.report
