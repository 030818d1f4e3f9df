"""TensorBoard's Custom Scalars tab. The main one sorts by name, which puts the loss behind pages of quantiles."""

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.util.tensor_util import make_tensor_proto

TAG = metadata.CONFIG_SUMMARY_TAG
_CHARTS = {
    "Loss": r"^(train|eval/.*)/loss$",
    "Top-1 accuracy": r".*/top1_accuracy$",
    "Gradient norm": r"^train/grad_norm$",
    "Learning rate": r"^train/lr$",
    "Tokens a second": r"^train/tokens_per_second$",
    "Peak memory by stage, GiB": r".*/peak_memory_gib$",
    "Idle share by stage": r".*/idle_share$",
}


def summary() -> Summary:
    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[tags]))
        for title, tags in _CHARTS.items()
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Overview", chart=charts)])
    tensor = make_tensor_proto(layout.SerializeToString())
    return Summary(value=[Summary.Value(tag=TAG, tensor=tensor, metadata=metadata.create_summary_metadata())])
