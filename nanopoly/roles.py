"""Each parameter's role, which decides its optimizer, its weight decay and its rounding.

A role follows from the parameter's name, and from the type of the module that holds it.

    proj_in, proj_out   the matrix of an nn.Linear that has this name, inside an FFN
    matrix              that of any other nn.Linear: attention's, a router, the head
    embedding           the table of an nn.Embedding
    weight              another tensor that is named weight, such as a shape's or a convolution's
    gain                a vector or a number, and whatever has a name that ends in gain or bias
    unknown             any other tensor
"""

from typing import Any

from torch import Tensor, nn

MATRICES = "proj_in", "proj_out", "matrix"


def role_of(model: nn.Module, name: str) -> str:
    owner_path, _, own_name = name.rpartition(".")
    owner = model.get_submodule(owner_path)
    if isinstance(owner, nn.Linear) and own_name == "weight":
        for projection in ("proj_in", "proj_out"):
            if ".ffn." in name and owner_path.endswith(projection):
                return projection
        return "matrix"
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return "embedding"

    parameter = model.get_parameter(name)
    is_vector = parameter.squeeze().dim() < 2
    # A norm's scale is a vector named weight too, but unlike a triangle, a norm has no proj_out.
    if own_name == "weight" and (parameter.dim() > 1 or hasattr(owner, "proj_out")):
        return "weight"
    is_named_gain = own_name.endswith(("gain", "bias"))
    is_look_back = name.endswith("_mix.shares")
    if is_vector or is_named_gain or is_look_back or not parameter.requires_grad:
        return "gain"
    return "unknown"


def parameters(model: Any, *kinds: str, within: str = "") -> dict[str, Tensor]:
    """The parameters that have one of these roles. By default, all but the gains."""
    kinds = kinds or (*MATRICES, "embedding", "weight", "unknown")
    return {
        name: p
        for name, p in model.named_parameters()
        if name.startswith(within) and model.roles[name] in kinds
    }
