import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorapipe.config.key_types import config_type, dotted
from lorapipe.errors import UserError


def test_the_required_keys_are_enough(load, folder, caplog):
    config = load()
    assert (config.model, config.output_dir) == ("owner/model", folder / "out")
    assert not caplog.messages


def test_every_mistake_is_named_at_once(mistakes):
    text = "lora_rnak = 8\npipeline_stages = 3\nuse_dora = True\ntokenizer = './none'\n[optimizer]\nlr = 'fast'"
    found = mistakes(text, world_size=4)
    assert [line.partition(":")[0] for line in found] == ["line 3", "line 4", "line 5", "line 6", "line 8"]
    assert "Did you mean 'lora_rank'?" in found[0]
    assert "Use 1, 2 or 4" in found[1]


def test_missing_keys_do_not_hide_conflicts(mistakes):
    found = "\n".join(mistakes("from_scratch = true\n[rl]", whole=True))
    for words in "model is missing", "output_dir is missing", "[[datasets]]", "rl.method is missing", "needs full_fine":
        assert words in found


@pytest.mark.parametrize(
    "text",
    [
        "from_scratch = true\nful_fine_tune = true",
        "from_scratch = true\nfull_fine_tune = True",
        "pipeline_stages = 'two'\nstage_layers = [1, 1]",
        "loss_type = 'focal_loss'\nfocal_loss_gamma = -1",
        "lr_scheduler = 'cosine'\n[optimizer]\nlr = -1\nlr_min = 0.01",
    ],
)
def test_one_mistake_causes_no_others(mistakes, text):
    assert len(mistakes(text)) == 1


def test_a_misspelled_required_key_is_not_also_missing(mistakes):
    text = "modle = 'a/b'\noutput_dir = 'out'\n[[datasets]]\npath = 'train.jsonl'"
    assert mistakes(text, whole=True) == [
        "line 1: unknown key modle. Did you mean 'model'?",
        "line 4: unknown key datasets.0.path. Did you mean 'dataset_path'?",
    ]


def test_a_misplaced_key_does_not_hide_a_mistake_in_the_right_one(mistakes):
    assert len(mistakes("lr = 1e-4\n[optimizer]\nlr = 'abc'")) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[optimizer]\nepochs = 2", "epochs is a top-level key, but it follows [optimizer]"),
        ("lr = 1e-4", "lr belongs under [optimizer]"),
        ("sequence_len = 512", "sequence_len belongs under [[datasets]]"),
        ("learning_rate = 1e-4", "Did you mean 'lr'? It belongs under [optimizer]"),
        ("LORA-RANK = 4", "Did you mean 'lora_rank'?"),
        ("[optimiser]\nlr = 1", "Did you mean 'optimizer'?"),
        ("[quantization.hqq.dynamic_config]\n'mlp.up' = {nbit = 2}", "Did you mean 'nbits'?"),
        ("zzz = 1", "unknown key zzz. docs/config.md"),
        ("rejected_sampling = true", "rejected_sampling is a kind of DPO"),
        ("rejected_sampling_max_new_tokens = 0", "rejected_sampling_max_new_tokens = 0 must be"),
        ("[sampling]\ntop_p = 0", "sampling.top_p = 0 must be"),
        ("sample_prompts = 'Why?'", "questions go in a list"),
        ("epochs = true", "epochs = true must be a number above 0."),
        ("zero_stage = true", "must be 0, 1, 2 or 3."),
        ("stage_layers = [true]", "stage_layers = [true] must be a list of whole numbers of at least 0."),
        ("lora_rank = 1.5", "must be a whole number above 0."),
        ("lora_alpha = nan", "must be a number above 0."),
        ("lora_alpha = 'inf'", "must be a number above 0."),
        ("lora_dropout = 1", "must be a number of at least 0 and below 1."),
        ("pipeline_stages = 0", "pipeline_stages = 0 must be a whole number above 0 or 'auto'."),
        ("activation_checkpointing = 'CPU'", "must be true, false, 'cpu', 'unsloth' or 'auto'. Did you mean 'cpu'?"),
        ("modules_to_save = 'a, b'", "['a', 'b']"),
        ("run_name = 7", "Put it in quotes."),
        ("optimizer = 'adamw'", "Write [optimizer] on a line of its own"),
        ("[[optimizer]]\nlr = 1", "Write [optimizer] on a line of its own"),
        ("[eval_datasets]\ndataset_path = 'train.jsonl'", "Write [[eval_datasets]], in double brackets."),
        ('epochs = "\\u001b[2J"', "\\u001b[2J"),
    ],
)
def test_a_mistake_is_one_line_with_its_fix(mistakes, text, words):
    (found,) = mistakes(text)
    assert words in found


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ('[optimizer]\nlr = "2e-4"', "optimizer.lr", 2e-4),
        ("[optimizer]\ntype = 'AdamW8bit'", "optimizer.type", "adamw8bit"),
        ("zero_stage = '1'", "zero_stage", 1),
        ("offload_mlp_to_cpu = '1'", "offload_mlp_to_cpu", 1),
        ("offload_mlp_to_cpu = 1", "offload_mlp_to_cpu", 1),
        ("offload_mlp_to_cpu = true", "offload_mlp_to_cpu", True),
        ("resume_from_checkpoint = 'False'", "resume_from_checkpoint", False),
        ("sliding_window = ['8', 16]", "sliding_window", (8, 16)),
        ("batch_size_tokens = 1e4", "batch_size_tokens", 10_000),
        ("run_name = '007'", "run_name", "007"),
        ("keep_states = -1", "keep_states", None),
    ],
)
def test_values_are_read_as_meant(load, text, key, value):
    found = load(text).lookup(key)
    assert (found, type(found)) == (value, type(value))


def test_unnamed_datasets_are_counted(load):
    entry = "dataset_path = 'train.jsonl'\n"
    config = load(f"[[datasets]]\n{entry}name = 'a'\n[[datasets]]\n{entry}[[eval_datasets]]\n{entry}")
    assert [entry.name for entry in config.datasets] == ["a", "dataset0", "dataset1"]
    assert config.eval_datasets[0].name == "eval_dataset0"


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("lora_rank=4", "lora_rank", 4),
        ("optimizer.lr = 1e-5", "optimizer.lr", 1e-5),
        ("lr_scheduler=cosine", "lr_scheduler", "cosine"),
        ("datasets.0.max_rows=5", "datasets.0.max_rows", 5),
        ("datasets.0.columns={text = 'body'}", "datasets.0.columns", {"text": "body"}),
        ("datasets.1.dataset_path=owner/data", "datasets.1.dataset_path", "owner/data"),
        ("eval_datasets.0.dataset_path=owner/data", "eval_datasets.0.dataset_path", "owner/data"),
        ("target_modules=['q_proj']", "target_modules", ("q_proj",)),
        ("target_modules=[q_proj, v_proj]", "target_modules", ("q_proj", "v_proj")),
        ("run_name=1.10", "run_name", "1.10"),
        ("run_name=2024-01-02", "run_name", "2024-01-02"),
        ("run_name=lr=1", "run_name", "lr=1"),
        ("resume_from_checkpoint=true", "resume_from_checkpoint", True),
        ("quantization.bnb.load_in_8bit=true", "quantization.bnb.bits", 8),
    ],
)
def test_overrides(load, override, key, value):
    assert load("lora_rank = 8", override).lookup(key) == value


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("lora_rank", "write key=value"),
        ("lora_rank=0", "must be a whole number above 0"),
        ("lora_rnak=4", "Did you mean 'lora_rank'?"),
        ("lr=1", "lr belongs in [optimizer]"),
        ("datasets.5.max_rows=1", "datasets is a list of 1"),
        ("datasets.max_rows=1", "as in datasets.0"),
        ("datasets[0].max_rows=1", "as in datasets.0.max_rows"),
        ("model.name=x", "model is not a table"),
    ],
)
def test_a_bad_override_is_named_as_typed(mistakes, override, words):
    (found,) = mistakes("lora_rank = 8", override)
    assert found.startswith(f"--set {override}: ")
    assert words in found


KEYS = [dotted(table.replace(".N", ".0"), key) for table, key_type in config_type().tables() for key in key_type.keys]
WORDS = ["0", "1", "2", "-1", "0.5", "1e99", "nan", "true", "false", "''", "'auto'", "'~x/y'", "07:30:00", "'('"]
VALUES = [*WORDS, *(f"[{word}]" for word in WORDS), "[]", "[[]]", "{}", "[{}]", "{a = 1}", "{a = {b = 1}}"]


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=6))
def test_any_values_load_or_get_a_message(load, values):
    try:
        assert load("", *(f"{key}={value}" for key, value in values.items()), world_size=4).datasets
    except UserError as error:
        assert len(str(error).splitlines()) > 1


def test_no_heavy_library_is_imported(load):
    load("[wandb]")
    code = """if True:
        import sys
        from lorapipe.config import load_config
        load_config('config.toml')
        print(*{'torch', 'numpy', 'transformers', 'wandb'} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
