"""The part of the config reference that does not come from the schema."""

PREFACE = """\
<!-- Written by `python -m lorapipe.config.reference`. Edit lorapipe/config/, not this page. -->

# Config reference

A run is one TOML file. Only `model`, `output_dir` and one `[[datasets]]` entry are required. To get a commented file
to start from:

```sh
lorapipe init --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl
```

Top-level keys go above the first `[table]`: in TOML, all that follows a header belongs to it. For completion in an
editor that uses Taplo, begin the file with `#:schema` and the path of [config.schema.json](config.schema.json).

## How the file is checked

One message names every mistake, with its line and the likely fix, and the exit status is 2. Unknown keys are mistakes.
A key that has no effect given the others gets a notice. A number or a boolean in quotes is read as one. The file may be
UTF-8, UTF-16 or UTF-32, with any line endings, of up to 1 MiB and 32 levels of nesting.

qlora-pipe's keys keep their meaning, with these differences:

| In the file | What happens |
| --- | --- |
| `rejected_sampling`, `rejected_sampling_max_new_tokens`, `[sampling]` | Refused. |
| `lora_weight_dtype = 'float16'` | The adapters train in float32, with a notice. |
| `layers_to_transform` with `full_fine_tune` | It applies, with a notice. qlora-pipe ignores it. |
| A training set and an eval set of one name | The training set is renamed `NAME_train`, with a notice. |
| An eval set with no name | It is `eval_dataset0`, `eval_dataset1`, and so on. |

## Paths

`~` is expanded. A relative path is looked for in the working directory, then in the config's folder. `output_dir` and
`cache_dir` are always relative to the working directory. A model, tokenizer or dataset of the form `name` or
`owner/name` is a Hub id, unless it is a local path or has a data file's suffix. Write `./owner/name` to rule that out.

## Overrides

`--set key=value` wins over everything else, and may be repeated. The value is TOML, or else a string. Dots lead into
tables, and numbers into lists, counting from 0.

```sh
lorapipe train --config config.toml --set optimizer.lr=1e-4 --set datasets.0.max_rows=500 --set lr_scheduler=cosine
```

## A DeepSpeed config

Values in `--deepspeed_config FILE` win over the TOML file, with a notice where they differ. `"auto"` is unset.

| DeepSpeed setting | Becomes |
| --- | --- |
| `train_micro_batch_size_per_gpu` | `micro_batch_size_per_gpu` |
| `gradient_accumulation_steps`, `gradient_clipping`, `steps_per_print` | The key of that name |
| `train_batch_size` | `global_batch_size`; with `batch_size_tokens`, only `gradient_accumulation_steps` |
| `zero_optimization.stage` | `zero_stage` |
| `bf16.enabled`, `fp16.enabled` | `model_weight_dtype` |
| `lr`, `betas`, `eps` and `weight_decay` of `Adam` or `AdamW` | `[optimizer]`, whose `type` stays |
| `WarmupLR`, `WarmupDecayLR`, `WarmupCosineLR` | `lr_scheduler` `'constant'`, `'linear'` or `'cosine'` |
| Bucket sizes, `overlap_comm`, `stage3_*`, loss-scale tuning, profilers | Nothing, with a notice |
| Offload, other optimizers and schedulers, a logarithmic warm-up, all else | Refused by name |

A translated warm-up is one step ahead of DeepSpeed's, whose first step has a rate of 0.
"""
