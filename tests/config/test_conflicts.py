import sys

import pytest

FULL = "full_fine_tune = true\n"
EVAL_SET = "[[eval_datasets]]\ndataset_path = 'train.jsonl'\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("pipeline_stages = 3", "does not divide the 4 ranks"),
        ("pipeline_stages = 2\nstage_layers = [1, 2, 3]", "stage_layers has 3 entries"),
        ("pipeline_stages = 'auto'\nstage_layers = [1, 2]", "stage_layers has 2 entries"),
        ("layers_to_transform = '0-3'", "ranges of first:last"),
        ("layers_to_transform = '5:2'", "ranges of first:last"),
        ("layers_to_transform = '0:3,'", "ranges of first:last"),
        ("layers_to_transform = []", "empty list"),
        ("sliding_window = []", "empty list"),
        ("target_modules = 'q_proj,v_proj'", "['q_proj', 'v_proj']"),
        ("target_modules = '*_proj'", "not a regular expression"),
        ("[quantization.bnb]\n[quantization.hqq]", "both quantize"),
        ("load_in_4bit = true\n[quantization.hqq]", "both quantize"),
        ("[quantization.bnb]\nload_in_4bit = true\nload_in_8bit = true", "are both true"),
        ("load_in_4bit = true\n[quantization.bnb]\nload_in_8bit = true", "are both true"),
        ("load_in_4bit = true\n[quantization.bnb]\nload_in_4bit = false", "true at the top"),
        ("[quantization.bnb]\nllm_int8_has_fp16_weight = true", "must be false"),
        ("[quantization.bnb]\nllm_int8_enable_fp32_cpu_offload = true", "must be false"),
        ("use_dora = true\n[quantization.bnb]\nload_in_8bit = true", "use_dora does not work"),
        (FULL + "load_in_4bit = true", "cannot train quantized"),
        (FULL + "[quantization.hqq]", "cannot train quantized"),
        (FULL + "init_adapter = '.'", "init_adapter cannot"),
        (FULL + "use_dora = true", "use_dora cannot"),
        (FULL + "[optimizer]\nuse_loraplus = true", "use_loraplus cannot"),
        (FULL + "scale_weight_norms = 1", "scale_weight_norms cannot"),
        (FULL + "modules_to_save = ['lm_head']", "modules_to_save cannot"),
        (FULL + "offload_mlp_to_cpu = 2", "offload_mlp_to_cpu cannot"),
        (FULL + "model_weight_dtype = 'float16'", "'float32' or 'bfloat16'"),
        ("from_scratch = true", "needs full_fine_tune"),
        ("zero_stage = 2\npipeline_stages = 2", "cannot run in a pipeline"),
        ("zero_stage = 3\npipeline_stages = 'auto'", "cannot run in a pipeline"),
        ("zero_stage = 3\nload_in_4bit = true", "cannot shard quantized"),
        ("zero_stage = 3\noffload_mlp_to_cpu = true", "offload_mlp_to_cpu"),
        ("zero_stage = 1\n[optimizer]\ntype = 'AdamW8bit'", "'adamw8bit'"),
        ("zero_stage = 2\n[optimizer]\ntype = 'paged_adamw'", "'paged_adamw'"),
        ("global_batch_size = 8\nbatch_size_tokens = 99", "Keep one"),
        ("global_batch_size = 10\nmicro_batch_size_per_gpu = 2", "x 4 replicas. Use 8 or 16."),
        ("global_batch_size = 8\ngradient_accumulation_steps = 1", "contradicts"),
        ("warmup_steps = 5\nwarmup_ratio = 0.1", "both set the warm-up"),
        ("loss_type = 'focal_loss'", "needs focal_loss_gamma"),
        ("loss_type = 'focal_loss_star'\nfocal_loss_gamma = 0", "above 0"),
        ("loss_type = 'exponentiated_cross_entropy_loss'\nfocal_loss_gamma = 0", "above 0"),
        ("loss_type = 'focal_loss'\nfocal_loss_gamma = 1\n[rl]\nmethod = 'dpo'", "with [rl]"),
        ("lr_scheduler = 'cosine'\n[optimizer]\nlr = 1e-5\nlr_min = 1e-4", "is above optimizer.lr"),
        (f"{EVAL_SET}name = 'a'\n{EVAL_SET}name = 'a'", "have the name 'a'"),
        ("[[datasets]]\ndataset_path = 'train.jsonl'\neval_size = 2.5", "whole number of rows"),
        (f"[rl]\nmethod = 'dpo'\n{EVAL_SET}dataset_type = 'doclist'", "needs preference pairs"),
    ],
)
def test_refused(mistakes, caplog, text, words):
    (found,) = mistakes(text, world_size=4)
    assert found.startswith("line ")
    assert words in found
    assert not caplog.messages


@pytest.mark.parametrize(
    "text",
    [
        "pipeline_stages = 2\nstage_layers = [0, 3]\nzero_stage = 1",
        "layers_to_transform = '0:3, 7, 16:31'",
        "target_modules = '.*(q|v)_proj'",
        "use_dora = true\nload_in_4bit = true\nzero_stage = 2",
        FULL + "modules_to_save = []\nuse_dora = false\noffload_mlp_to_cpu = 0\nzero_stage = 3",
        "model_weight_dtype = 'float16'",
        "global_batch_size = 16\nmicro_batch_size_per_gpu = 2\ngradient_accumulation_steps = 2",
        "warmup_steps = 0\nwarmup_ratio = 0.1",
        "loss_type = 'focal_loss'\nfocal_loss_gamma = 0",
    ],
)
def test_accepted_in_silence(load, caplog, text):
    load(text, world_size=4)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            FULL + "lora_rank = 16\nlora_alpha = 8\nlora_dropout = 0.1\nlora_weight_dtype = 'float16'",
            "lora_rank, lora_alpha, lora_dropout and lora_weight_dtype have no effect with full_fine_tune.",
        ),
        ("init_adapter = '.'\nlora_rank = 4", "lora_rank has no effect with init_adapter"),
        ("init_adapter = '.'\nexpert_lora_rank = 0", "expert_lora_rank has no effect with init_adapter"),
        ("batch_size_tokens = 99\nmicro_batch_size_per_gpu = 1", "micro_batch_size_per_gpu has no effect"),
        ("sample_packing = false\nshare_prefixes = true", "share_prefixes has no effect"),
        ("use_column_major_topology = true", "with one stage"),
        ("eval_steps = 5", "without an eval set"),
        ("force_constant_lr = 1e-5\nwarmup_steps = 5", "warmup_steps has no effect"),
        ("lr_step_factor = 0.5", "unless lr_scheduler = 'step'"),
        ("init_adapter = '.'\nuse_dora = true", "use_dora has no effect with init_adapter"),
        (FULL + "layers_to_transform = '0:1'", "only layers_to_transform train"),
        ("focal_loss_gamma = 2", "focal_loss_gamma has no effect"),
        ("[optimizer]\nlr_min = 1", "lr_min has no effect with lr_scheduler = 'constant'"),
        ("[optimizer]\nkahan_sum = true", "kahan_sum has no effect"),
        ("[optimizer]\nloraplus_lr_ratio = 4", "loraplus_lr_ratio has no effect"),
        ("[rl]\nmethod = 'orpo'\ndpo_beta = 0.1", "rl.dpo_beta has no effect"),
        ("lora_dropout = 0.1\n[rl]\nmethod = 'dpo'", "lora_dropout has no effect"),
        ("[quantization.bnb]\nload_in_8bit = true\nbnb_4bit_quant_type = 'fp4'", "bnb_4bit_quant_type has no effect"),
        ("[quantization.bnb]\nload_in_4bit = false\nbnb_4bit_use_double_quant = true", "double_quant has no effect"),
        ("[quantization.hqq.dynamic_config]\nup_proj = {quant_zero = true}", "HQQ has retired quant_zero"),
        ("[[datasets]]\ndataset_path = 'train.jsonl'\nsample_weight = 2", "datasets.0.sample_weight has no effect"),
        (EVAL_SET + "eval_size = 0.1", "eval_datasets.0.eval_size has no effect"),
    ],
)
def test_a_key_without_effect_gets_a_notice(load, caplog, text, words):
    load(text)
    (notice,) = caplog.messages
    assert words in notice


def test_float16_adapters_train_in_float32(load, caplog):
    assert load("lora_weight_dtype = 'float16'").lora_weight_dtype == "float32"
    assert "train in float32" in caplog.text


def test_an_eval_set_keeps_a_name_that_a_training_set_shares(load, caplog):
    config = load(EVAL_SET + "name = 'books'", dataset="name = 'books'")
    assert (config.datasets[0].name, config.eval_datasets[0].name) == ("books_train", "books")
    assert "'books_train'" in caplog.text


def test_a_missing_wandb_is_named(mistakes, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in mistakes("[wandb]")[0]


@pytest.mark.parametrize(
    ("text", "replicas", "whole"),
    [
        ("gradient_accumulation_steps = 3", 2, 6),
        ("global_batch_size = 24\nmicro_batch_size_per_gpu = 2", 3, 12),
        ("pipeline_stages = 'auto'\ngradient_accumulation_steps = 5", 2, 5),
        ("pipeline_stages = 'auto'\nglobal_batch_size = 5", 4, 5),
    ],
)
def test_micro_batches_in_a_step(load, text, replicas, whole):
    assert load(text, world_size=replicas).micro_batches_per_step(replicas) == whole


def test_without_a_world_size_any_number_of_replicas_may_come(load, mistakes):
    assert load("global_batch_size = 8\ngradient_accumulation_steps = 2\npipeline_stages = 3").global_batch_size == 8
    assert "contradicts" in mistakes("global_batch_size = 8\ngradient_accumulation_steps = 3")[0]
