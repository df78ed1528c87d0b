"""Gives a model the tensors that were found for it in a folder."""

from __future__ import annotations

from typing import Mapping

from torch import nn

from ..checkpoint.crew import Crew
from ..checkpoint.format import Contents
from ..checkpoint.initialise import RESET
from ..checkpoint.meta import allocated, initialise
from ..checkpoint.pages import populate
from ..checkpoint.restore import ModelLoader
from ..training import ipu
from .deferred import Deferred
from .folder import Folder, Weights
from .keys import tensors_of


def fill(
    crew: Crew,
    model: nn.Module,
    folder: Folder,
    found: Mapping[str, Deferred],
    strict: bool = False,
    made_anew: set[str] | frozenset[str] = frozenset(),
) -> list[str]:
    """Give the model what was `found`. If they are on meta, initialise what no file holds and the names `made_anew`.

    Returns the loader's warnings.
    """
    ipu.fetch_weights(model)  # or a later fetch would overwrite what is loaded
    with allocated(crew, model) as fresh:
        weights = ModelLoader(crew, model, Weights(folder, found), Contents(), strict)
        anew = {x for name, x in tensors_of(model).items() if name in made_anew}
        crew.tell()  # so that nothing changes if any replica refuses
        way_out = "the files lack it, so fill it in the _init_weights of the model's class"
        initialise(model, fresh.keys() - (weights.stored_tensors() - anew), fresh, RESET, way_out)
        ipu.weights_changed(model)
        crew.show_progress("Loading", weights.nbytes)
        crew.work(populate(fresh))
        weights.load()
        fresh.give_back(weights.skipped_tensors() - anew)
    return list(weights.warnings())
