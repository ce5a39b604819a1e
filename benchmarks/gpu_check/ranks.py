"""Two ranks under `torchrun` must give what one GPU gives alone."""

from typing import Any

from benchmarks.gpu_check.checks import GREEDY, TREE, alike
from benchmarks.gpu_check.rig import Figures, Rig
from executor import Checkpoint
from executor.ranks.place import Place
from phases import Phase


def against_one(rig: Rig, model: Checkpoint, **options: Any) -> Figures:
    place = Place.from_environment()
    if place.ranks == 1:
        return {"skipped": "needs two GPUs, and a process on each"}
    # With divided experts each rank has its own requests, and one must serve the other once it has ended.
    prompts = rig.prompts(9, 300, 31)[place.rank :]
    with rig.engine(model, draft=model, shape=TREE, distributed=False) as engine:
        expected = engine.generate(prompts, GREEDY)
    backend = rig.backend()
    with rig.engine(model, backend, draft=model, shape=TREE, **options) as engine:
        if engine.is_follower:
            engine.follow()
            return {"passed": backend.replayed[Phase.VERIFY] > 0}
        figures = alike(engine.generate(prompts, GREEDY), expected)
    is_graphed = backend.replayed[Phase.VERIFY] > 0
    return figures | {"passed": figures["passed"] and is_graphed, "replayed": dict(backend.replayed)}
