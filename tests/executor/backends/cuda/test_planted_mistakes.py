"""The stand-ins earn their keep: each mistake here would be silent on a GPU, and fails without one."""

import attrs
import pytest
import torch

from executor.backends.cuda import attention, masks
from executor.backends.cuda.graph_runner import GraphRunner
from executor.backends.cuda.model import CudaModel
from phases import Phase, RuleViolationError
from tests.executor.backends.cuda import recorded_graph
from tests.executor.backends.cuda.stand_in import StandInGpu, stand_in_backend
from tests.executor.test_conformance import MAX_ERROR, shadow_errors
from tests.executor.tiny import TARGET, TREE, windowed


def last_page_of_zero(patch):
    patch(attention.PagedAttention, "_last_page_lens", lambda self, kv_lens: [n % 4 for n in kv_lens])


def last_page_always_full(patch):
    patch(attention.PagedAttention, "_last_page_lens", lambda self, kv_lens: [4] * len(kv_lens))


def stale_graph_input(patch):
    stage = GraphRunner._stage

    def replace_the_buffer(self, *inputs):
        self._tokens = self._tokens.clone()
        stage(self, *inputs)

    patch(GraphRunner, "_stage", replace_the_buffer)


def flashinfer_plan_skipped_on_replay(patch):
    plan = attention.PagedAttention.plan

    def only_once(self, batch):
        if batch.phase != Phase.DECODE or not hasattr(self, "planned"):
            plan(self, batch)

    patch(attention.PagedAttention, "plan", only_once)


def model_plan_skipped(patch):
    plan = CudaModel.plan
    patch(CudaModel, "plan", lambda self, batch: batch.phase == Phase.DRAFT_EXTEND or plan(self, batch))


def int64_offsets(patch):
    patch(
        StandInGpu, "pinned", lambda self, values, dtype: torch.tensor(values, dtype=dtype).to(_wider(dtype))
    )


def _wider(dtype):
    return torch.int64 if dtype == torch.int32 else dtype


def mask_offsets_in_bits(patch):
    plan = masks.PackedMask.plan

    def in_bits(self, batch):
        skipped = plan(self, batch)
        self.offsets *= 8
        return skipped

    patch(masks.PackedMask, "plan", in_bits)


def tree_window_left_out_of_the_mask(patch):
    build = masks.PackedMask.__init__
    patch(masks.PackedMask, "__init__", lambda self, *arguments: build(self, *arguments[:-1], None))


def page_index_out_of_range(patch):
    pad = GraphRunner.pad

    def with_no_page(self, batch):
        padded = pad(self, batch)
        return attrs.evolve(padded, pages=tuple(tuple(page or -1 for page in own) for own in padded.pages))

    patch(GraphRunner, "pad", with_no_page)


def host_read_in_a_graph(patch):
    write = masks.PackedMask.write
    patch(masks.PackedMask, "write", lambda self, *inputs: inputs[2].any() and write(self, *inputs))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (last_page_of_zero, "last_page_len"),
        (last_page_always_full, "plan-before-run"),
        (stale_graph_input, "wrong logits"),
        (flashinfer_plan_skipped_on_replay, "plan-before-run"),
        (model_plan_skipped, "plan-before-run"),
        (int64_offsets, "int32"),
        (mask_offsets_in_bits, "mask does not take"),
        (tree_window_left_out_of_the_mask, "plan-before-run"),
        (page_index_out_of_range, "page indices"),
        (host_read_in_a_graph, "waits for the device"),
    ],
)
@pytest.mark.drafter_fails
@pytest.mark.slow
def test_a_planted_mistake_is_caught(plant, symptom, monkeypatch, caplog):
    def conformance():
        errors = shadow_errors(stand_in_backend(), windowed(TARGET), shape=TREE, overlap=True)
        assert not caplog.messages, caplog.messages  # A drafter's failure is only logged.
        assert max(errors.values()) < MAX_ERROR, "wrong logits"

    caplog.set_level("WARNING")
    plant(monkeypatch.setattr)
    with pytest.raises((AssertionError, RuntimeError, RuleViolationError), match=symptom):
        conformance()


def test_a_replay_sees_new_contents_but_not_new_numbers_or_tensors():
    state = {"buffer": torch.ones(2), "scale": 2.0}
    original = state["buffer"]
    replay, output = recorded_graph.capture(lambda: (state["buffer"] * state["scale"]).add_(1)[:1])
    original.fill_(5)
    state.update(buffer=torch.zeros(2), scale=100.0)
    replay()
    assert output.tolist() == [11]


@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda x: x.sum().item(), lambda x: x[x > 0], bool])
def test_a_host_read_during_capture_raises(read):
    with pytest.raises(recorded_graph.HostReadError):
        recorded_graph.capture(lambda: read(torch.ones(1)))
