"""The plots of a run, as plain data in Plotly's terms. `trialhead.runs` hands these to Plotly.

The dashboard's page draws them itself, in `static/figure.js`, which must know every term that they use.

A plot has `data` and `layout`, or else `absent`, which says why there is nothing to draw. It goes beyond
Plotly's own schema in two ways, so that it suits any theme and stays small:

- Each `color` is the name of one in the dashboard's palette.
- A trace may have `lines`, which are drawn as one trace with gaps. Each has `x`, `y`, the times `t` that can
  stand in for `x`, and one `id`, `text` and `hovertext` for all of its points.

Where an axis leaves out values that would flatten the rest, `spans` has the range of the rest, by its name.
"""
