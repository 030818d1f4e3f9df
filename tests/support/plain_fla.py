"""flash-linear-attention's two chunked rules, token by token from their definitions, and as a package to import."""

from itertools import pairwise

import torch


def delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    """The gated delta rule has one log decay `g` for each head, and KDA one for each channel of the keys."""
    assert initial_state is None and not output_final_state
    assert q.dtype == k.dtype == v.dtype and beta.shape == v.shape[:3] == g.shape[:3]
    if cu_seqlens is not None:
        assert len(q) == 1 and cu_seqlens[-1] == q.shape[1] and cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    dtype, bounds = v.dtype, [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    q, k, v, g, beta = (tensor.float() for tensor in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q * q.shape[-1] ** -0.5, k))
    decay, outputs = g.exp().view(*v.shape[:3], -1, 1), []
    for start, stop in pairwise(bounds):
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
        for t in range(start, stop):
            state = state * decay[:, t]
            correction = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
            state = state + k[:, t, :, :, None] * correction[:, :, None]
            outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, dim=1).to(dtype), None


def write_package(folder):
    for path, name in {"gated_delta_rule": "chunk_gated_delta_rule", "kda": "chunk_kda"}.items():
        (folder / "fla" / "ops").mkdir(parents=True, exist_ok=True)
        (folder / "fla" / "ops" / f"{path}.py").write_text(f"from {__name__} import delta_rule as {name}\n")
    (folder / "fla" / "__init__.py").touch()
    (folder / "fla" / "ops" / "__init__.py").touch()
    return folder
