"""What the fork server imports, once, so that no rank has to."""

import gc
import importlib
import os

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

for module in (
    "lorapipe.cli",
    "lorapipe.inference",
    "lorapipe.trainer",
    "lorapipe.distributed.groups",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(module)

# Otherwise each rank's first collection walks, and so copies, all that was imported.
gc.freeze()
