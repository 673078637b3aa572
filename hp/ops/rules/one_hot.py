"""one_hot. ATen's is a composite that skips its range check on a subclass, so hp has an op of its own."""

import torch
import torch.nn.functional as F

from hp.layout import Layout
from hp.ops.factors import Factors, dims
from hp.ops.table import rule


@torch.library.custom_op("hp::one_hot", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def checked_one_hot(indices: torch.Tensor, num_classes: int) -> torch.Tensor:
    return F.one_hot(indices, num_classes)


checked_one_hot.register_fake(lambda indices, num_classes: indices.new_empty(*indices.shape, num_classes))
checked_one_hot.register_vmap(
    lambda _, in_dims, indices, num_classes: (checked_one_hot(indices, num_classes), in_dims[0])
)


@rule(checked_one_hot)
def one_hot(indices: Layout) -> Factors:
    return Factors([dims(indices)], [[*dims(indices), None]])
