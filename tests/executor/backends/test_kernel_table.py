import attrs
import pytest

from executor import Checkpoint
from executor.backends.kernel_table import DRAFTER_PHASES, KERNELS, TARGET_PHASES, choose_kernels
from executor.models.description import Precision
from phases import InvalidInputError
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.tiny import TARGET, tiny_engine

DEVICES = [("cpu", None), ("reference", None)]
DEVICES += [("cuda", gpu) for gpu in [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 1), (13, 0)]]


def experts(precision, **changes):
    description = Checkpoint.random(SIZES | FAMILIES["qwen3_moe"] | changes).description
    return attrs.evolve(description, precision=precision)


def names(*arguments):
    return [kernel.name for kernel in choose_kernels(*arguments).values()]


@pytest.mark.parametrize(("backend", "gpu"), DEVICES)
def test_every_model_has_a_kernel_for_every_phase_in_one_order(backend, gpu):
    for description in (TARGET.description, *map(experts, Precision)):
        for phases in (TARGET_PHASES, DRAFTER_PHASES):
            choice = choose_kernels(description, backend, gpu, phases)
            (layout,) = {kernel.layout for kernel in choice.values()}
            assert all(choice[phase].serves(phase, layout) for phase in phases)


@pytest.mark.parametrize(
    "description",
    [
        experts(Precision.FLOAT),
        experts(Precision.NVFP4_WEIGHTS),
        experts(Precision.NVFP4, moe_intermediate_size=96),
    ],
)
def test_fp4_kernels_need_input_scales_and_whole_tiles(description):
    assert names(description, "cuda", (10, 0), TARGET_PHASES) == ["grouped-mm"] * 3


@pytest.mark.parametrize(
    ("gpu", "kernels", "message"),
    [
        ((10, 0), ["cutedsl-nvfp4"], "for EXTEND: cutedsl-nvfp4 serves DECODE, DRAFT, VERIFY with gate-up"),
        ((10, 0), ["cutedsl-nvfp4-swapped", "grouped-mm-eager"], "for EXTEND: .*up-gate.*gate-up"),
        ((9, 0), ["cutlass-nvfp4"], "for EXTEND: cutlass-nvfp4 needs a compute capability from 10.0 to 12.9"),
        ((8, 0), ["grouped-mm-eager"], "for DECODE: grouped-mm-eager serves EXTEND"),
        ((9, 0), ["cpu", "cublas"], "cpu is for the cpu back end; cublas is for models without experts"),
        ((9, 0), ["marlin"], "kernels must be a list of some of cpu, "),
        ((9, 0), "cublas", "kernels must be a list"),
        ((9, 0), [], "kernels must be a list"),
    ],
)
def test_a_phase_without_a_kernel_is_refused_before_weights_load(gpu, kernels, message):
    model = Checkpoint("experts", experts(Precision.NVFP4), open_weights=pytest.fail)
    with pytest.raises(InvalidInputError, match=message):
        tiny_engine(stand_in_backend(capability=gpu), model, kernels=kernels)


def test_names_are_distinct():
    assert len({entry.kernel.name for entry in KERNELS}) == len(KERNELS)
