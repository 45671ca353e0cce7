"""Object detection operators.

Internally, boxes are float32 in planar layout: [corner, axis, ...], with the minimum corner first, so that arithmetic
vectorises across boxes. Ties between scores go to the lower index.
"""
