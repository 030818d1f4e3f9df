"""Save a model's tokens, logits and greedy reply for some chats. `benchmarks.merge versions` runs this as a script.

    python benchmarks/model_outputs.py MODEL CHATS.json RESULT.safetensors [LIBRARIES]

Packages in the folder LIBRARIES are used in place of the installed ones.
"""

import json
import os
import sys
from pathlib import Path


def main(folder: str, chats: str, result: str, *libraries: str) -> None:
    sys.path[:1] = libraries  # In place of this script's folder, whose modules could hide a library's.
    os.environ["USE_HUB_KERNELS"] = "0"
    if libraries:
        sys.modules["kernels"] = None  # It needs a newer huggingface_hub than Transformers 4 allows.

    import torch
    import transformers
    from safetensors.torch import save_file

    print(f"Loading in Transformers {transformers.__version__}.", flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    prompts = [tokenizer.apply_chat_template(chat, **options) for chat in json.loads(Path(chats).read_text())]
    with torch.no_grad():
        outputs = {
            "tokens": torch.cat([prompt["input_ids"][0] for prompt in prompts]),
            "logits": torch.cat([model(**prompt).logits[0] for prompt in prompts]),
            "reply": model.generate(**prompts[-1], do_sample=False, max_new_tokens=16),
        }
    save_file(outputs, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
