import pytest
import torch
from safetensors.torch import load_file

from lorapipe.core.model_files import with_dtype
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import LorapipeError
from lorapipe.saver.exports import with_stop_tokens
from lorapipe.saver.shards import write_model
from tests.saver.fakes import assert_same


def test_shards_are_written_while_the_tensors_still_come(tmp_path):
    files_so_far = []

    def tensors():
        for index, size in enumerate([10, 10, 50, 10, 10, 10]):
            files_so_far.append(len(list(tmp_path.iterdir())))
            yield str(index), torch.zeros(size)

    shards = write_model(tmp_path, tensors(), Ranks(), max_shard_bytes=80)
    assert [list(shard.tensor_bytes) for shard in shards] == [["0", "1"], ["2"], ["3", "4"], ["5"]]
    assert files_so_far == [0, 0, 0, 1, 2, 2]


def test_a_buffer_may_be_reused_and_only_floats_are_cast(tmp_path):
    def tensors():
        buffer = torch.zeros(2)
        yield "first", buffer
        yield "second", buffer.add_(1)
        yield "codes", torch.tensor([257, 3])
        yield "empty", torch.zeros(0)

    (shard,) = write_model(tmp_path, tensors(), Ranks(), torch.bfloat16)
    floats = {"first": torch.zeros(2), "second": torch.ones(2), "empty": torch.zeros(0)}
    expected = {name: tensor.bfloat16() for name, tensor in floats.items()} | {"codes": torch.tensor([257, 3])}
    assert_same(load_file(tmp_path / shard.file), expected)


def test_a_name_that_comes_twice_is_an_error(tmp_path):
    with pytest.raises(LorapipeError, match="twice was handed in"):
        write_model(tmp_path, [("twice", torch.zeros(1)), ("twice", torch.ones(1))], Ranks())


@pytest.mark.parametrize(
    ("known", "expected"), [({}, [7, 2]), ({"eos_token_id": 2}, [2, 7]), ({"eos_token_id": [0, 7]}, [0, 7, 2])]
)
def test_stop_tokens_join_those_of_the_base_model(known, expected):
    generation = known | {"temperature": 0.6, "_from_model_config": True}
    assert with_stop_tokens(generation, [7, 2]) == {"temperature": 0.6, "eos_token_id": expected}


def test_the_dtype_is_replaced_wherever_the_config_gives_it():
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "rope_parameters": {"factor": 2}}
    expected = {"torch_dtype": "float16", "text_config": {"dtype": "float16"}}
    assert with_dtype(config, "float16") == config | expected
