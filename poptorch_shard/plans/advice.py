"""What the error for a wrong plan adds: where features of different replicas meet, and a plan that would be right."""

from __future__ import annotations

from typing import Any, Mapping

import numpy
from torch import nn

from .matching import as_globs
from .paths import ancestors, relative_to
from .traced.calls import ModelCall
from .traced.layers import Layer
from .traced.regions import Survey
from .traced.search import Limits, traced_plan


def first_crossing(model: nn.Module, layers: Mapping[str, Layer], call: ModelCall) -> str:
    """A sentence on the first operator that joins features which the plan has put on different replicas."""
    survey, steps = Survey(model, layers), []
    owners = numpy.full(survey.count, -1)
    for path, (module, *_) in layers.items():
        is_row = getattr(module, "input_is_sharded", False)
        for position in range(module.mesh.size()) if is_row or not getattr(module, "gather_output", True) else ():
            for start, length in module.shares.spans(position):
                owners[survey.ids(path, not is_row)[start : start + length]] = position

    def on_join(first: Any, second: Any) -> None:
        if (owners[first] != owners[second]).any():
            steps.append(survey.trace.step)

    survey.trace.labels.on_join = on_join
    survey.follow(call)
    return f". {steps[0]!s} joins features that the plan does not keep on one replica" if steps else ""


def better_styles(model: nn.Module, layers: Mapping[str, Layer], call: ModelCall, path: str) -> str:
    """The styles that a rehearsal finds for the layer at `path` and for those beside it."""
    styles, reasons, *_ = traced_plan(model, call, Limits())
    if not path:
        return f". Use this instead, from ps.find_plan: {as_globs(model, styles)}" if styles else ""
    if path not in styles:
        lone = "Column(gather_output=True) or Row(input_is_sharded=False)"
        return f". No plan pairs {path} with another layer: {reasons[path]}. Leave it out, or give it {lone}"
    block = next((each for each in reversed(ancestors(path)) if len(relative_to(each, layers)) > 1), "")
    own = {name: style for name, style in styles.items() if name == block or relative_to(block, [name])}
    return f". For {block or 'the model'}, use this instead, from ps.find_plan: {as_globs(model, own)}"
