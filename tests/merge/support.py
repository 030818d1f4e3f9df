import torch
from safetensors.torch import load_file, save_file

from lorapipe.cli import build_parser
from lorapipe.merge import merge_adapter
from tests.support.oracle import load_model

TOKENS = torch.arange(3, 250, 11)[None]


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model.eval()(input_ids=tokens, use_cache=False).logits


def assert_same_logits(model, reference, tokens=TOKENS):
    torch.testing.assert_close(logits(model, tokens), logits(reference, tokens), atol=1e-4, rtol=1e-4)


def merge(*arguments):
    args = build_parser().parse_args(["merge", *map(str, arguments)])
    return args.run(args)


def merged(adapter, **options):
    merge_adapter(adapter, adapter.with_name("merged"), **options)
    return load_model(adapter.with_name("merged"))


def rewrite(adapter, change):
    path = adapter / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)
