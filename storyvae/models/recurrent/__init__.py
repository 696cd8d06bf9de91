"""CVAE-Cache, Plan-CVAE and their recurrent baselines.

A Flax module holds weights and returns a cell: a pytree that takes one step. Teacher forcing and
the sampler call the same `DecoderCell` and the same cache update. A new part gets the fast path of
`nn/recurrence.py` by being a cell whose matrices are `Product`s.
"""
