"""Each op's rule as a pure function: `hp.ops.<name>(layouts, static_args) -> out_layouts`.

>>> mesh = hp.Mesh((4,), ("tp",))
>>> a, b = hp.Layout(mesh, (8, 16), hp.P(None, "tp")), hp.Layout(mesh, (16, 4), hp.P())
>>> hp.ops.mm((a, b), {})
(f32[8, 4]{sum@tp},)
>>> hp.ops.mm.plan((a, b), {}).in_layouts
(f32[8, 16@tp], f32[16@tp, 4])

Ops that are made of others need the tracer, so `hp/wiring.py` supplies the look-up of these names.
"""
