"""Gives a model the tensors that were found for it in a folder."""

from __future__ import annotations

from typing import Mapping

from torch import nn

from ..checkpoint.format.metadata import Contents
from ..checkpoint.initialise import RESET
from ..checkpoint.meta import allocated, initialise
from ..checkpoint.pages import populate
from ..checkpoint.participants import Participants
from ..checkpoint.restore import ModelLoader
from ..parameters.device_copies import fetch_weights, weights_changed
from .deferred import Deferred
from .folder import Folder, Weights
from .keys import state_tensors


def fill(
    participants: Participants,
    model: nn.Module,
    folder: Folder,
    found: Mapping[str, Deferred],
    strict: bool = False,
    made_anew: set[str] | frozenset[str] = frozenset(),
) -> list[str]:
    """Give the model what was `found`. If they are on meta, initialise what no file holds and the names `made_anew`.

    Returns the loader's warnings.
    """
    fetch_weights(model)  # or a later fetch would overwrite what is loaded
    with allocated(participants, model) as fresh:
        weights = ModelLoader(participants, model, Weights(folder, found), Contents(), strict)
        anew = {x for name, x in state_tensors(model).items() if name in made_anew}
        participants.tell()  # so that nothing changes if any replica refuses
        way_out = "the files lack it, so fill it in the _init_weights of the model's class"
        initialise(model, fresh.keys() - (weights.stored_tensors() - anew), fresh, RESET, way_out)
        weights_changed(model)
        participants.show_progress("Loading", weights.nbytes)
        participants.work(populate(fresh))
        weights.load()
        fresh.give_back(weights.skipped_tensors() - anew)
    return list(weights.warnings())
