"""What users call: `show` in a terminal, and `_repr_html_` in a notebook."""

from html import escape

import torch

from hp.display import contents, picture, svg, text
from hp.errors import ShardingError
from hp.layout import Layout, Mesh
from hp.runtime.tensor import ShardedTensor, unwrap


def _picture(x: object) -> picture.Picture:
    if isinstance(x, Mesh):
        return picture.of_mesh(x)
    if isinstance(x, Layout):
        return picture.of_layout(x)
    inner, shown = unwrap(x) if isinstance(x, torch.Tensor) else (x, [])
    if not isinstance(inner, ShardedTensor):
        what = "plain tensor, which is whole on every rank" if isinstance(x, torch.Tensor) else type(x).__name__
        raise ShardingError(f"hp.show takes a Mesh, a Layout or a sharded tensor, not a {what}.")
    layout = inner._value.layout
    found = picture.of_layout(layout)
    if mapped := [str(d) for d in range(layout.ndim) if d not in shown]:
        found.notes.append(f"vmap hides dim {', '.join(mapped)} from the function.")
    return found


def show(x: Mesh | Layout | torch.Tensor) -> None:
    """Print which rank holds which block. It never communicates. In a notebook, the three draw themselves.

    >>> hp.show(hp.Layout(hp.Mesh((2, 2), ("dp", "tp")), (4, 5), hp.P(None, "tp")))
    f32[4, 5@tp]
            dim 1 @tp
    dim 0   0:3   3:5
          ┌─────┬─────┐
      0:4 │ 0,2 │ 1,3 │
          └─────┴─────┘
    Uneven: shapes run from [4, 2] to [4, 3], at most 48 B.
    Replicated over dp: 2 ranks hold each block.

    `0,2` are ranks with copies of a block, and `0 + 2` are ranks with the terms of a pending sum.
    """
    print(text.draw(_picture(x)))


def html(x: Mesh | Layout | ShardedTensor) -> str:
    values = f"<pre>{escape(contents.tensor_repr(x))}</pre>" if isinstance(x, ShardedTensor) else ""
    return svg.draw(_picture(x)) + values
