"""Values that are fine one by one, but cannot work together."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain

from lorapipe.config.diagnostics.notices import unused_keys
from lorapipe.config.findings import Findings, listed, show
from lorapipe.config.schema import Config
from lorapipe.config.variants import LONGEST_NAME, flattened, variants_of
from lorapipe.objectives import RowKind

Conflicts = Iterator[tuple[str, ...]]
"""Each is a message, followed by the keys that it rests on. The first key gives the line."""


def check_conflicts(config: Config, world_size: int | None, findings: Findings) -> None:
    own = (_conflicts(variant.config, world_size) for variant in variants_of(config))
    for message, *keys in chain(_sweep(config), *own):
        findings.mistake(message, *keys)


def _conflicts(config: Config, world_size: int | None) -> Conflicts:
    checks = [_layout(config, world_size), _quantization(config), _datasets(config)]
    if config.trains:
        checks += [_unavailable(config), _zero(config), _trainable(config), _targets(config)]
        checks += [_global_batch(config, world_size), _recipe(config)]
    return chain(*checks, _sampling_objective(config), _generating(config))


def _sweep(config: Config) -> Conflicts:
    if not config.sweep:
        return
    variants = variants_of(config)
    if max(len(variant.name) for variant in variants) > LONGEST_NAME:
        yield "[sweep] has too many keys to name a folder by. Move those with one value out of it.", "sweep"
    reasons = [{key: reason for reason, keys in unused_keys(each.config) for key in keys} for each in variants]
    for key, values in flattened(config.sweep):
        if len(values) > 1 and all(key in own for own in reasons):
            yield f"sweep.{key} cannot be swept, since it has no effect {reasons[0][key]}.", key
    if config.full_fine_tune:
        yield "[sweep] trains adapters over one frozen model, so it cannot be used with full_fine_tune.", "sweep"
    if config.zero_stage >= 2:
        yield f"[sweep] cannot be used with zero_stage = {config.zero_stage}. Use 1, or pipeline_stages.", "zero_stage"


def _generating(config: Config) -> Conflicts:
    if config.zero_stage < 3:
        return
    reason = "zero_stage = 3 keeps no layer whole on any GPU, so"
    if not config.trains:
        yield f"{reason} it only trains. Add --set zero_stage=0 --set pipeline_stages=auto.", "zero_stage"
    elif config.objective.samples_per_row:
        yield f"{reason} the objective cannot sample. Use pipeline_stages instead.", "zero_stage"
    elif config.sample_prompts:
        yield f"{reason} it cannot answer sample_prompts. Remove them, or use pipeline_stages.", "sample_prompts"


def _sampling_objective(config: Config) -> Conflicts:
    objective = config.objective
    if config.rejected_sampling and (config.rl is None or config.rl.method != "dpo"):
        yield (
            "rejected_sampling is a kind of DPO. Add [rl] with method = 'dpo', or remove it.",
            "rejected_sampling",
            "rl",
        )
    if not objective.samples_per_row:
        return
    if config.keeps_start_adapter and config.full_fine_tune:
        yield (
            "rejected_sampling and rl.grpo_beta hold samples against the starting adapter, and with full_fine_tune "
            "that would be a second model. Train an adapter, or do without them.",
            "full_fine_tune",
        )
    if objective.samples_per_row > 1 and config.sampling.temperature == 0:
        yield "sampling.temperature = 0 makes all samples of a prompt the same. Raise it.", "sampling.temperature"
    if isinstance(config.sliding_window, tuple):
        yield "an objective that samples needs one sliding_window, and not a list.", "sliding_window"


def _unavailable(config: Config) -> Conflicts:
    if config.wandb and find_spec("wandb") is None:
        yield "[wandb] needs the wandb package. Run `pip install wandb`, or remove the table.", "wandb"


def _layout(config: Config, world_size: int | None) -> Conflicts:
    stages, layers = config.pipeline_stages, config.stage_layers
    if stages != "auto" and world_size and world_size % stages:
        divisors = listed([str(count) for count in range(1, world_size + 1) if world_size % count == 0], "or")
        yield (
            f"pipeline_stages = {stages} does not divide the {world_size} rank{'s' * (world_size > 1)} of this run. "
            f"Use {divisors}, or start a multiple of {stages} ranks.",
            "pipeline_stages",
        )
    if layers is not None and len(layers) != stages:
        yield (
            f"stage_layers has {len(layers)} entries, but pipeline_stages = {show(stages)}. Give one for each stage, "
            "and the number of stages.",
            "stage_layers",
            "pipeline_stages",
        )
    if layers is not None and config.pipeline_schedule == "dualpipev":
        yield "stage_layers gives each stage one chunk, and 'dualpipev' needs two. Remove one.", "pipeline_schedule"
    for key in "sliding_window", "gpu_memory_gib", "layers_to_transform", "target_modules", "sample_prompts":
        if config.lookup(key) == ():
            yield f"{key} is an empty list. Fill it, or remove it to get the default.", key


def _zero(config: Config) -> Conflicts:
    zero = f"zero_stage = {config.zero_stage}"
    if config.zero_stage >= 2 and config.pipeline_stages != 1:
        yield (
            f"{zero} cannot run in a pipeline. Use zero_stage = 1, or pipeline_stages = 1.",
            "zero_stage",
            "pipeline_stages",
        )
    if config.zero_stage == 3 and config.is_quantized:
        yield f"{zero} cannot shard quantized weights. Split the model with pipeline_stages instead.", "zero_stage"
    if config.zero_stage == 3 and config.offload_mlp_to_cpu:
        yield f"{zero} cannot shard the weights that offload_mlp_to_cpu keeps on the host. Remove one.", "zero_stage"
    if config.zero_stage == 3 and config.compile is True:
        yield f"{zero} gathers weights in hooks that cannot be compiled. Remove compile = true.", "compile"
    if config.zero_stage == 3 and config.fp8_matmul:
        yield f"{zero} cannot shard the weights that fp8_matmul holds. Remove one.", "fp8_matmul"
    kind = config.optimizer.type
    if config.zero_stage and ("8bit" in kind or "paged" in kind):
        yield f"{zero} cannot shard the state of optimizer.type = '{kind}'. Use 'adamw', or no ZeRO.", "zero_stage"


def _quantization(config: Config) -> Conflicts:
    if config.bnb and config.quantization.hqq:
        bnb_name = "[quantization.bnb]" if config.quantization.bnb else "load_in_4bit"
        yield f"{bnb_name} and [quantization.hqq] both quantize the model. Keep one.", "quantization.hqq"
    if (bnb := config.quantization.bnb) is None:
        return
    table = "quantization.bnb"
    if bnb.load_in_8bit and (bnb.load_in_4bit or config.load_in_4bit):
        yield "load_in_4bit and load_in_8bit are both true. Keep one.", f"{table}.load_in_8bit"
    elif config.load_in_4bit and bnb.load_in_4bit is False:
        yield "load_in_4bit is true at the top and false in [quantization.bnb]. Keep one.", "load_in_4bit"
    for name, reason in (
        ("llm_int8_enable_fp32_cpu_offload", "To keep weights on the host, use offload_mlp_to_cpu."),
        ("llm_int8_has_fp16_weight", "It keeps the unquantized weight, and so saves nothing."),
    ):
        if getattr(bnb, name):
            yield f"{table}.{name} must be false. {reason}", f"{table}.{name}"
    if bnb.load_in_8bit and config.use_dora:
        yield "use_dora does not work on load_in_8bit weights. Use four bits, or plain LoRA.", "use_dora"


def _trainable(config: Config) -> Conflicts:
    if not config.full_fine_tune:
        if config.from_scratch:
            yield (
                "from_scratch needs full_fine_tune = true: adapters would leave the weights random.",
                "from_scratch",
                "full_fine_tune",
            )
        return
    if config.fp8_matmul:
        yield "fp8_matmul is for the frozen matrices under adapters. Remove it, or full_fine_tune.", "fp8_matmul"
    if config.is_quantized:
        yield (
            "full_fine_tune cannot train quantized weights. Remove the quantization, or train adapters.",
            "full_fine_tune",
        )
    for key, reason in {
        "init_adapter": "Merge the adapter with `lorapipe merge`, and give the result as the model.",
        "use_dora": "It is a kind of adapter. Remove one of the two.",
        "optimizer.use_loraplus": "It sets the rates of adapters. Remove one of the two.",
        "scale_weight_norms": "It caps the norms of adapters. Remove one of the two.",
        "modules_to_save": "To train only some weights, list them in target_modules.",
        "offload_mlp_to_cpu": "Only frozen weights can stay on the host. Remove one of the two.",
    }.items():
        if config.lookup(key):
            yield f"{key} cannot be used with full_fine_tune. {reason}", key
    if config.model_weight_dtype == "float16":
        yield (
            "full_fine_tune cannot train float16 weights, in which small updates vanish. "
            "Set model_weight_dtype to 'float32' or 'bfloat16'.",
            "model_weight_dtype",
        )


def _targets(config: Config) -> Conflicts:
    layers, targets = config.layers_to_transform, config.target_modules
    if isinstance(layers, str) and not all(map(_is_layer_range, layers.split(","))):
        yield (
            f"layers_to_transform = {show(layers)} must be ranges of first:last, as in '0:3,16:31', ends included.",
            "layers_to_transform",
        )
    if isinstance(targets, str):
        if re.fullmatch(r"[\w.]+([, ]+[\w.]+)+", targets):
            as_list = show(targets.replace(",", " ").split())
            yield f"target_modules as one string is a regular expression. Write a list: {as_list}.", "target_modules"
        try:
            re.compile(targets)
        except re.error as error:
            yield f"target_modules = {show(targets)} is not a regular expression: {error}.", "target_modules"


def _is_layer_range(text: str) -> bool:
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?::\s*(\d{1,5})\s*)?", text)
    return match is not None and int(match[1]) <= int(match[2] or match[1])


def _global_batch(config: Config, world_size: int | None) -> Conflicts:
    if (total := config.global_batch_size) is None:
        return
    if config.batch_size_tokens:
        yield (
            "global_batch_size counts rows, but batch_size_tokens makes their number vary. Keep one.",
            "global_batch_size",
        )
        return
    stages, rows = config.pipeline_stages, config.micro_batch_size_per_gpu
    # With 'auto' the step is the same on any number of replicas, as if there were one.
    replicas = 1 if stages == "auto" else world_size // stages if world_size and world_size % stages == 0 else None
    unit = rows * (replicas or 1)
    factors = f"micro_batch_size_per_gpu = {rows}" + (f" x {replicas} replicas" if (replicas or 1) > 1 else "")
    keys = "global_batch_size", "micro_batch_size_per_gpu", "pipeline_stages"
    if total % unit:
        nearest = listed([str(size) for size in (total // unit * unit, (total // unit + 1) * unit) if size], "or")
        yield f"global_batch_size = {total} is not a multiple of {factors}. Use {nearest}.", *keys
    elif "gradient_accumulation_steps" in config.model_fields_set:
        steps = config.gradient_accumulation_steps
        if total != unit * steps if replicas else total % (unit * steps):
            yield (
                f"global_batch_size = {total} contradicts gradient_accumulation_steps = {steps} x {factors}. "
                "Remove gradient_accumulation_steps: it follows from the others.",
                *keys,
            )


def _recipe(config: Config) -> Conflicts:
    if config.warmup_steps and config.warmup_ratio is not None:
        yield "warmup_steps and warmup_ratio both set the warm-up. Keep one.", "warmup_ratio"
    if config.lr_decays and config.optimizer.lr_min > config.peak_lr:
        yield (
            f"optimizer.lr_min = {config.optimizer.lr_min:g} is above optimizer.lr = {config.peak_lr:g}. Lower it.",
            "optimizer.lr_min",
            "optimizer.lr",
        )
    if config.loss_type == "cross_entropy_loss":
        return
    loss = f"loss_type = '{config.loss_type}'"
    if config.rl:
        yield f"{loss} cannot be used with [rl], which has its own objective. Remove one of the two.", "loss_type"
    elif config.focal_loss_gamma is None:
        yield f"{loss} needs focal_loss_gamma. Set it above 0.", "loss_type", "focal_loss_gamma"
    elif config.focal_loss_gamma == 0 and config.loss_type in ("focal_loss_star", "exponentiated_cross_entropy_loss"):
        yield f"{loss} divides by focal_loss_gamma. Set it above 0.", "focal_loss_gamma"


def _datasets(config: Config) -> Conflicts:
    for table in "datasets", "eval_datasets":
        names = set()
        for index, entry in enumerate(getattr(config, table)):
            key = f"{table}.{index}"
            if entry.name in names:
                yield f"two entries of [[{table}]] have the name {show(entry.name)}. Rename one.", f"{key}.name"
            names.add(entry.name)
            for name in "eval_size", "subsample":
                if (size := getattr(entry, name) or 0) > 1 and size % 1:
                    yield (
                        f"{key}.{name} = {size:g} must be a share below 1, or a whole number of rows.",
                        f"{key}.{name}",
                    )
            rows, kind = config.objective.rows, f"{key}.dataset_type"
            if rows != RowKind.SEQUENCES and entry.dataset_type in ("textfile", "doclist", "megatron"):
                needed = {RowKind.PAIRS: "preference pairs", RowKind.LABELLED: "rows with a label"}.get(rows, "prompts")
                yield f"[rl] needs {needed}, but {kind} = '{entry.dataset_type}' is plain text.", kind
            if rows == RowKind.PROMPTS and entry.overlong == "truncate":
                yield f"{key}.overlong = 'truncate' would have the model go on from half a prompt.", f"{key}.overlong"
