"""All of a model's pipeline layers in this process, for tests of the layers that need no ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch, Row, TokenSequence
from lorapipe.core.layout import Layout
from lorapipe.core.token_batch import collate
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.models import open_model

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def make_config(model="model", **keys):
    keys = {key: str(value) if key == "init_adapter" else value for key, value in keys.items()}
    return Config(model=str(model), output_dir="runs", datasets=[{"dataset_path": "rows"}], **keys)


def micro_batch_of(rows):
    sequences = [TokenSequence(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows]
    return MicroBatch(tuple(Row("rows", index, (sequence,)) for index, sequence in enumerate(sequences)))


class WholeModel:
    def __init__(self, folder, device="cpu", *, tokenizer_size=0, special_tokens=None, **keys):
        config = make_config(folder, **{"model_weight_dtype": "float32", "compile": False, **keys})
        device = torch.device(device)
        self.model = open_model(config, device, tokenizer_size=tokenizer_size, special_tokens=special_tokens)
        count = self.model.skeleton.layer_count
        self.layers = torch.nn.ModuleList(map(self.model.build_layer, range(count + 2))).train()
        layout = Layout((count,), (count if config.activation_checkpointing else 0,), 1)
        self.runner = LayerRunner(config, layout, self.model.first_trainable_layer)

    @property
    def parameters(self):
        return self.model.trainable_parameters()

    def batch(self, micro_batch):
        model = self.model
        shares = model.shares_prefixes and model.rope.is_fixed_up_to(max(map(len, micro_batch.sequences)))
        return model.with_layer_arguments(
            collate(micro_batch, model.device, packed=model.packs_rows, share_prefixes=shares)
        )

    def predict(self, rows, **settings):
        """`settings` are the micro-batch's."""
        batch, outputs = self.batch(replace(micro_batch_of(rows), **settings)), ()
        for index, layer in enumerate(self.layers):
            outputs = self.runner(layer, index, outputs, batch)
        return outputs

    def losses(self, rows, **options):
        return -self.predict(rows, **options).log_probs

    def gradients(self, rows, **options):
        """Of the mean loss. An adapter that got no gradient is an error here, not a zero."""
        found = torch.autograd.grad(self.losses(rows, **options).mean(), list(self.parameters.values()))
        return {name: g if g.is_meta else g.cpu() for name, g in zip(self.parameters, found, strict=True)}
