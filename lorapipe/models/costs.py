"""The work of each pipeline layer, for balancing the stages."""

from lorapipe.models.pipe import CausalLMPipe


def layer_costs(model: CausalLMPipe, *, mean_length: float, trained_share: float, recomputes: bool) -> list[float]:
    """Multiply-adds for an average token, forward and backward, in the order of `model.layer_specs()`."""
    skeleton, text = model.skeleton, model.text_config
    first_trainable = model.first_trainable_layer
    costs = [0.0] * (skeleton.layer_count + 2)
    for name, parameter in skeleton.model.named_parameters(remove_duplicate=False):
        index = model.spec_index(name)
        if index == 0 or parameter.ndim < 2 or not skeleton.is_text(name):
            continue
        is_head = index == len(costs) - 1
        recomputed = parameter.requires_grad if is_head else recomputes
        passes = 1 if index < first_trainable else 2 + parameter.requires_grad + recomputed
        share = trained_share if is_head else 1.0
        if ".experts." in name:
            share = text.num_experts_per_tok / skeleton.expert_count
        costs[index] += passes * share * parameter.numel()

    attention = mean_length * text.num_attention_heads * model.head_size
    for index in range(1, len(costs) - 1):
        costs[index] += attention * (1 if index < first_trainable else 3.5 + recomputes)
    return costs
