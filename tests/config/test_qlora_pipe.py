"""qlora-pipe's keys keep their place, their values and their defaults."""

import tomllib

import pytest

EVERY_KEY = """
model_weight_dtype = 'bfloat16'
attn_implementation = 'flash_attention_2'
load_in_4bit = false
full_fine_tune = false
lora_rank = 32
lora_alpha = 8
lora_dropout = 0.1
lora_weight_dtype = 'bfloat16'
target_modules = ['o_proj']
layers_to_transform = '0:3,16:31'
use_dora = true
modules_to_save = ['lm_head']
scale_weight_norms = 2.0
micro_batch_size_per_gpu = 2
batch_size_tokens = 3000
gradient_accumulation_steps = 6
group_by_length = true
pipeline_stages = 2
use_column_major_topology = true
activation_checkpointing = 'unsloth'
offload_mlp_to_cpu = 3
epochs = 3
gradient_clipping = 0
lr_scheduler = 'none'
warmup_steps = 0.25
force_constant_lr = 1e-5
loss_type = 'cross_entropy_loss'
focal_loss_gamma = 1.1
load_balancing_loss_coef = 0.01
eval_steps = 30
eval_before_first_step = true
eval_after_last_step = false
eval_gradient_accumulation_steps = 2
logging_steps = 5
steps_per_print = 2
save_steps = 90
save_every_n_epochs = 2
save_dtype = 'float16'
checkpoint_on_save = true
save_checkpoint_on_epoch_end = false
resume_from_checkpoint = true
checkpoint_every_n_minutes = 45
keep_states = 2
load_optimizer_states = false
dataset_combination_mode = 'interleave'
dataset_interleave_stopping_strategy = 'all_exhausted'
rl = {method = 'dpo', dpo_beta = 0.05}

[optimizer]
type = 'adamw_kahan'
lr = 3e-5
beta1 = 0.8
beta2 = 0.98
eps = 1e-7
weight_decay = 0
lr_min = 1e-6
kahan_sum = false
use_loraplus = true
loraplus_lr_ratio = 8

[[datasets]]
name = 'pairs'
dataset_type = 'axolotl'
dataset_path = '{folder}/pairs.yml'
sequence_len = 1000
eval_size = 0.1
subsample = 0.5
num_repeats = 2
sample_weight = 2.5

[[eval_datasets]]
name = 'held_out'
dataset_type = 'pretokenized'
dataset_path = '{folder}'
sequence_len = 1000
"""
BITSANDBYTES = """
[quantization.bnb]
load_in_4bit = true
load_in_8bit = false
bnb_4bit_quant_type = 'fp4'
bnb_4bit_compute_dtype = 'bfloat16'
bnb_4bit_use_double_quant = true
bnb_4bit_quant_storage = 'float32'
llm_int8_threshold = 5.0
llm_int8_skip_modules = ['o_proj']
llm_int8_enable_fp32_cpu_offload = false
llm_int8_has_fp16_weight = false
"""
HQQ = """
[quantization.hqq]
nbits = 3
group_size = 32
axis = 1
view_as_float = true
compute_dtype = 'bfloat16'
skip_modules = ['lm_head']
dynamic_config = {'mlp.up_proj' = {nbits = 2, quant_zero = true, quant_scale = true}}
"""


@pytest.mark.parametrize("quantization", [BITSANDBYTES, HQQ], ids=["bnb", "hqq"])
def test_every_key_loads_as_written(load, folder, quantization):
    (folder / "pairs.yml").touch()
    text = f"model = '{folder}'\noutput_dir = '{folder}'" + EVERY_KEY.replace("{folder}", str(folder)) + quantization
    assert load(text, whole=True, world_size=2).model_dump(mode="json", exclude_unset=True) == tomllib.loads(text)


def test_defaults(load):
    config = load("[quantization.hqq]")
    optimizer, hqq = config.optimizer, config.quantization.hqq
    assert (optimizer.beta1, optimizer.beta2, optimizer.eps, optimizer.weight_decay) == (0.9, 0.99, 1e-6, 0.01)
    assert (optimizer.lr_min, optimizer.kahan_sum, optimizer.loraplus_lr_ratio) == (0, True, 16)
    assert (hqq.nbits, hqq.group_size, hqq.axis) == (4, 64, 0)
    assert (config.lora_weight_dtype, config.target_modules, config.gradient_clipping) == ("float32", "all-linear", 1)
    assert (config.lr_scheduler, config.save_every_n_epochs, config.load_optimizer_states) == ("constant", 1, True)
