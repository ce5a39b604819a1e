import itertools

import attrs
import pytest

from executor import Checkpoint, SamplingParams
from executor.backends.cpu import CpuBackend, _native
from executor.backends.cpu.model import CpuModel, RowWork
from executor.bench import limits
from executor.bench.figures import figures_of, medians, ratio_of
from executor.bench.measure import Mode, Workload, measure
from executor.bench.report import Figures, Report, Setup, read_reports, to_json
from executor.bench.timing import RequestFailedError, Run, timed_run
from phases import Chain, InvalidInputError, Phase
from tests.executor.tiny import CONFIG, PROMPTS, TARGET, TREE, every_backend, tiny_engine

PARAMS = SamplingParams(max_tokens=13)
BLANK = Report(name="tiny", setup=Setup(model="tiny", max_tokens=13, temperature=0.0))
MODES = [Mode("plain"), Mode("own"), Mode("three", Chain(3))]


@every_backend
@pytest.mark.slow
def test_each_mode_drafts_in_its_own_shape_over_one_engine(backend, tmp_path):
    workload = Workload(
        modes=MODES, params=PARAMS, prompts=PROMPTS, tasks="aba", batches=[4], contexts=[[1] * 40]
    )
    report = measure(tiny_engine(backend, draft=TARGET, shape=Chain(1)), workload, BLANK)
    assert (list(report.per_task), list(report.per_batch)) == (["a", "b"], [4])
    for modes in (report.overall, report.per_task["b"], report.per_batch[4]):
        assert [(f.tokens_per_pass, f.acceptance, f.same_output) for f in modes.values()] == [
            (1, None, None),
            (2, 1, True),
            (4, 1, True),
        ]
    assert (report.overall["own"].mean_batch, report.per_batch[4]["plain"].mean_batch) == (1, 4)
    assert [list(figures.over) for figures in report.overall.values()] == [[], ["plain"], ["plain"]]
    assert list(report.per_context[40]) == ["plain"]
    assert set(report.overall["plain"].phase_s) == {Phase.EXTEND, Phase.DECODE, Phase.IDLE}
    assert (report.overall["own"].host_share is None) == (backend != "cpu")
    (tmp_path / "report.json").write_text(to_json(report))
    assert read_reports(tmp_path / "report.json") == [report]


def test_modes_take_turns_and_nothing_runs_twice_for_another_table():
    engine, calls = tiny_engine(draft=TARGET, shape=Chain(1)), []
    generate = engine.generate

    def noted(prompts, params):
        depth = engine.loop.scheduler.config.shape.max_draft_len if params[0].speculate else 0
        calls.append((prompts[0][0], depth))
        return generate(prompts, params)

    engine.generate = noted
    measure(engine, Workload(modes=MODES, params=PARAMS, prompts=PROMPTS[:2], tasks="ab", repeats=2), BLANK)
    warm_up, timed = calls[:3], calls[3:]
    assert [depth for _, depth in warm_up] == [0, 1, 3]
    assert [first for first, _ in timed] == [1, 1, 1, 7, 7, 7] * 2
    assert [depth for _, depth in timed] == [0, 1, 3, 1, 3, 0, 1, 3, 0, 3, 0, 1]


def test_a_different_output_is_reported():
    engine = tiny_engine(draft="lookup")
    generate = engine.generate
    engine.generate = lambda prompts, params: generate(
        prompts, attrs.evolve(params[0], logit_bias={3: 100} if params[0].speculate else {})
    )
    report = measure(engine, Workload(modes=MODES, params=PARAMS, prompts=PROMPTS[:1], tasks="a"), BLANK)
    assert report.overall["own"].same_output is False


def test_a_prompt_too_long_for_the_pool_is_refused_before_anything_runs():
    engine = tiny_engine(kv_tokens=32)
    engine.generate = pytest.fail
    workload = Workload(modes=MODES[:1], params=PARAMS, prompts=[[1]], tasks="a", contexts=[[1] * 60])
    with pytest.raises(InvalidInputError, match="pool"):
        measure(engine, workload, BLANK)


def test_kernel_time_covers_the_native_calls_of_both_models(monkeypatch):
    """On a clock that only native calls advance, no time lies outside them."""
    calls = []

    def counted(name, kernel):
        return lambda *arguments: (calls.append(name), kernel(*arguments))[1]

    for owner in (_native.Program, _native.Context):
        for name in {"run", "move", "choose", "log_normalizers"} & set(vars(owner)):
            monkeypatch.setattr(owner, name, counted(name, getattr(owner, name)))
    engine, before = tiny_engine(draft=TARGET, shape=TREE), _native.Program.run
    run = timed_run(engine, PROMPTS, attrs.evolve(PARAMS, logprobs=0), clock=lambda: float(len(calls)))
    assert set(calls) == {"run", "move", "choose", "log_normalizers"}
    assert 0 < run.round_kernel_seconds == run.round_seconds < run.seconds
    assert (_native.Program.run, engine.loop.observers) == (before, [])


def test_rounds_and_the_context_that_they_read_are_counted():
    run = timed_run(
        tiny_engine(), [[1] * 10, [2] * 10], SamplingParams(max_tokens=4), itertools.count().__next__
    )
    assert (run.rounds, run.round_requests, run.round_kv_tokens) == (3, 6, 2 * (11 + 12 + 13))
    assert 0 < run.round_kernel_seconds < run.round_seconds


@pytest.mark.drafts_nothing
def test_reading_a_prompt_is_no_part_of_a_round():
    def round_kernels(draft):
        engine = tiny_engine(draft=draft, chunk_tokens=8)
        params = SamplingParams(max_tokens=5)
        return timed_run(engine, [[1] * 60], params, itertools.count().__next__).round_kernel_seconds

    # The request ends while the drafter is still reading.
    assert round_kernels(TARGET) == round_kernels(None) > 0


def test_a_failed_request_gives_no_figures():
    engine = tiny_engine()
    engine.loop.executor.decode = lambda plan: 1 / 0
    with pytest.raises(RequestFailedError, match="ZeroDivisionError"):
        timed_run(engine, PROMPTS, PARAMS)


def test_rates_are_total_tokens_over_total_seconds():
    (real,) = tiny_engine().generate([[1] * 20], PARAMS)

    def run(tokens, decode_seconds):
        stats = attrs.evolve(
            real.stats,
            drafted=8,
            accepted=2,
            target_passes=6,
            prefill_seconds=0.5,
            decode_seconds=decode_seconds,
        )
        result = attrs.evolve(real, token_ids=[0] * tokens, stats=stats)
        return Run([result], 4.0, {"DECODE": 1.5}, 5, 10, 100, round_seconds=2.0, round_kernel_seconds=1.5)

    assert figures_of([run(11, 1.0), run(21, 4.0)], limits.Traffic(10**9, 10**7)) == Figures(
        decode_tok_s=6,
        prefill_tok_s=40,
        throughput_tok_s=4,
        first_token_ms=500,
        acceptance=0.25,
        tokens_per_pass=3,
        mean_batch=2,
        host_share=0.25,
        host_ms_per_round=100,
        host_ms_per_request=50,
        read_gb_s=3,
        phase_s={"DECODE": 3},
    )


def test_each_figure_has_its_own_median():
    repeats = [
        Figures(decode_tok_s=1.0, prefill_tok_s=5.0, phase_s={"DRAFT": 9.0}),
        Figures(decode_tok_s=90.0, prefill_tok_s=6.0, acceptance=0.5),
        Figures(decode_tok_s=2.0, prefill_tok_s=70.0, phase_s={"DRAFT": 1.0}),
    ]
    assert medians(repeats) == Figures(decode_tok_s=2, prefill_tok_s=6, acceptance=0.5, phase_s={"DRAFT": 1})


def test_the_drafters_reading_of_the_prompt_is_prefill_but_not_before_the_first_token():
    (real,) = tiny_engine().generate([[1] * 20], PARAMS)
    stats = attrs.evolve(real.stats, prefill_seconds=1.0, decode_seconds=4.0, drafter_prefill_seconds=1.0)
    figures = figures_of([Run([attrs.evolve(real, stats=stats)], 5.0)])
    assert (figures.decode_tok_s, figures.prefill_tok_s, figures.first_token_ms) == (12 / 3, 20 / 2, 1000)


def test_a_ratio_is_of_totals_and_its_range_is_of_single_turns():
    (real,) = tiny_engine().generate([[1] * 20], PARAMS)

    def runs(*seconds):
        return [Run([attrs.evolve(real, stats=attrs.evolve(real.stats, decode_seconds=s))]) for s in seconds]

    ratio = ratio_of("decode_tok_s", runs(1.0, 3.0), runs(4.0, 2.0))
    assert attrs.astuple(ratio) == pytest.approx((6 / 4, 2 / 3, 4))


def test_the_bytes_that_a_forward_reads():
    target = Checkpoint.random(CONFIG | {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 128})
    layers, head = 2 * 256 * (512 + 256 + 3 * 128), 256 * 256
    assert limits.traffic_of(tiny_engine(target=target)) == limits.Traffic(
        weight_bytes=2 * (layers + head), kv_bytes_per_token=2 * 2 * 2 * 64 * 2
    )


def test_each_row_count_that_fits_is_held_against_the_best_probe(monkeypatch):
    engine, ran = tiny_engine(prefix_cache=False), []
    run, bandwidths = CpuModel.run, iter([2e9, 1e9])
    work = RowWork(bytes=8 * 10**6, multiply_adds={"float": 10**6, "int8": 2 * 10**6})
    monkeypatch.setattr(engine.loop.executor.target, "row_work", work)
    monkeypatch.setattr(CpuBackend, "read_bandwidth", lambda _: next(bandwidths))
    monkeypatch.setattr(CpuBackend, "peak_arithmetic", lambda _: {"float": 2e9, "int8": 4e9, "int16": 3e9})
    monkeypatch.setattr(CpuModel, "run", lambda *arguments: ran.append(len(run(*arguments)[0])))
    report = limits.with_limits(engine, BLANK, repeats=2, clock=lambda: sum(ran) / 100)
    assert (report.bandwidth_gb_s, report.peak_gmac_s["int8"]) == (2, 4)
    assert {rows: attrs.astuple(cost) for rows, cost in report.per_rows.items()} == {
        rows: pytest.approx((10 * rows, 4, rows)) for rows in (1, 2, 4, 8, 16)
    }
