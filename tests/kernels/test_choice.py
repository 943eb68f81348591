"""The check at load, with the CPU runner standing in for a GPU where there is none."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.kernels import choice, trials
from dflash2_mlx.kernels.choice import METAL, TWINS, choose_kernels
from dflash2_mlx.kernels.examples import Shapes, examples
from dflash2_mlx.kernels.walk import MAX_CANDIDATES
from dflash2_mlx.sampling import noise
from tests.metal_on_cpu.trace import Launch, primitives
from tests.metal_on_cpu.translate import translate
from tests.support.soak import combinations
from tests.support.tiny import VOCAB, tiny_target

from .arrays import assert_close

SMALL = Shapes(3, 32, 2, 16, 300, 4, 8, mx.float32, mx.float32)
HALVED = replace(SMALL, dtype=mx.bfloat16, logits_dtype=mx.bfloat16)
NAMES = list(vars(METAL))

# Any warning that a test does not ask for fails it.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def clock(monkeypatch):
    """Every timed stretch takes one second, plus what a test adds to `now` during it."""
    clock = SimpleNamespace(now=0.0)

    def perf_counter():
        clock.now += 1
        return clock.now

    monkeypatch.setattr(trials, "time", SimpleNamespace(perf_counter=perf_counter))
    return clock


@pytest.fixture
def choose(monkeypatch, launched, clock):
    """Runs the check with some kernels replaced; gives its choice and the names that lost."""
    monkeypatch.setattr(choice, "on_metal", lambda: True)
    monkeypatch.setattr(choice, "_LAUNCHES_PER_ROUND", 1)
    monkeypatch.setattr(choice, "_TIMED_ROUNDS", 2)

    def choose(shapes=SMALL, **replacements):
        offered = replace(METAL, **replacements)
        monkeypatch.setattr(choice, "METAL", offered)
        chosen = choose_kernels(shapes)
        return chosen, [name for name in NAMES if vars(chosen)[name] is not vars(offered)[name]]

    return choose


def as_list(result):
    return [result] if isinstance(result, mx.array) else list(result)


def assert_acts_as_twin(function, name, shapes=SMALL):
    for call in examples(shapes)[name]:
        results = as_list(function(*call)), as_list(vars(TWINS)[name](*call))
        for got, expected in zip(*results, strict=True):
            if got.dtype == mx.uint32:
                assert got.tolist() == expected.tolist()
            else:
                assert_close(got, expected)


def planted(source, threads):
    def launch(first, *_):
        return mx.fast.metal_kernel(f"planted_{threads}", ["x"], ["y"], source)(
            inputs=[first],
            grid=(threads, 1, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[first.shape],
            output_dtypes=[first.dtype],
        )[0]

    return launch


def altered(name, change, output=0):
    def launch(*call):
        results = as_list(vars(METAL)[name](*call))
        results[output] = change(results[output])
        return results if len(results) > 1 else results[0]

    return launch


def test_without_metal_the_plain_twins_serve(monkeypatch):
    monkeypatch.setattr(choice, "on_metal", lambda: False)
    assert choose_kernels(SMALL) is TWINS


@pytest.mark.parametrize("shapes", [SMALL, HALVED], ids=["float32", "bfloat16"])
def test_kernels_that_agree_are_chosen(choose, launched, shapes):
    chosen, _ = choose(shapes)
    assert chosen == METAL
    assert len(set(launched)) == len(NAMES)


def test_a_target_checks_once_for_the_same_shapes(monkeypatch):
    checked = []
    monkeypatch.setattr(choice, "choose_delta", checked.append)
    one, other = (choice.TargetKernels.chosen_at_first_use() for _ in range(2))
    for kernels in (one, one, other):
        kernels.delta(SMALL)
    assert len(checked) == 2


def test_after_a_restart_kernels_are_checked_but_not_timed(choose, clock, launched):
    def slow_walk(*call):
        clock.now += 1
        return METAL.walk(*call)

    assert choose(walk=slow_walk)[1] == ["walk"]
    launched.clear()
    before = clock.now
    assert choose()[1] == ["walk"]
    assert (clock.now, len(set(launched))) == (before, len(NAMES))


def test_a_twin_that_fails_to_compile_serves_uncompiled(choose, monkeypatch):
    def failing(*_):
        raise RuntimeError("Unable to build metal library")

    monkeypatch.setattr(mx, "compile", lambda _: failing)
    with pytest.warns(RuntimeWarning, match="walk disagrees") as warnings:
        chosen, lost = choose(walk=altered("walk", mx.zeros_like))
    assert "build" not in str(warnings[0].message)
    assert (lost, chosen.walk) == (["walk"], TWINS.walk)
    monkeypatch.setattr(noise, "on_metal", lambda: True)
    assert noise.choose_gumbel.__wrapped__() is noise.hashed_gumbel


@pytest.mark.parametrize("for_a_lone_row", [1, 1 + 2**-22])
def test_compiled_noise_must_give_a_lone_row_the_same_bits(monkeypatch, for_a_lone_row):
    def compiled(tokens, *keys):
        return noise.hashed_gumbel(tokens, *keys) * (for_a_lone_row if len(keys[0]) == 1 else 1)

    monkeypatch.setattr(mx, "compile", lambda _: compiled)
    monkeypatch.setattr(noise, "on_metal", lambda: True)
    assert (noise.choose_gumbel.__wrapped__() is compiled) == (for_a_lone_row == 1)


def test_the_check_leaves_the_random_state_alone(choose):
    mx.random.seed(7)
    expected = mx.random.uniform().item()
    mx.random.seed(7)
    choose()
    assert mx.random.uniform().item() == expected


@pytest.mark.parametrize(
    ("name", "kernel", "reason"),
    [
        pytest.param("convolve", planted("no such statement;", 1), "did not run", id="build"),
        pytest.param("convolve", planted("y[0] = x[0];", 2048), "did not run", id="launch"),
        pytest.param("convolve", altered("convolve", lambda y: y * 1.01), "disagrees", id="1%"),
        pytest.param("convolve", altered("convolve", lambda y: y * mx.nan), "disagrees", id="NaN"),
        pytest.param("top_k", altered("top_k", lambda ids: ids + 1, 1), "disagrees", id="ids"),
        pytest.param("pair_scores", altered("pair_scores", mx.negative), "disagrees", id="sign"),
        pytest.param("walk", altered("walk", mx.zeros_like), "disagrees", id="path"),
        pytest.param("walk", altered("walk", mx.square, 1), "disagrees", id="q"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(choose, name, kernel, reason):
    with pytest.warns(RuntimeWarning, match=f"{name} {reason}") as warnings:
        chosen, lost = choose(**{name: kernel})
    assert len(warnings) == 1
    assert "\n" not in str(warnings[0].message)
    assert lost == [name]
    assert_acts_as_twin(vars(chosen)[name], name)


def test_a_fault_on_the_second_side_alone_is_found(choose):
    def forgets_the_residual(u, dynamic, base, depths, residual=None):
        return METAL.convolve(u, dynamic, base, depths, None if residual is None else residual * 0)

    with pytest.warns(RuntimeWarning, match="convolve disagrees"):
        _, lost = choose(convolve=forgets_the_residual)
    assert lost == ["convolve"]


def test_several_faults_share_one_warning(choose):
    faulty = {"top_k": planted("no such statement;", 1), "walk": altered("walk", mx.zeros_like)}
    with pytest.warns(RuntimeWarning, match="top_k did not run.*walk disagrees") as warnings:
        _, lost = choose(**faulty)
    assert len(warnings) == 1
    assert lost == ["top_k", "walk"]


@pytest.mark.parametrize(
    ("extra_seconds", "expected"),
    [(1.0, ["walk"]), (0.05, []), (-0.5, [])],
    ids=["clearly slower", "within the noise", "faster"],
)
def test_only_a_clearly_slower_kernel_gives_way_and_in_silence(
    choose, clock, extra_seconds, expected
):
    def walk(*call):
        clock.now += extra_seconds / len(examples(SMALL)["walk"])
        return METAL.walk(*call)

    chosen, lost = choose(walk=walk)
    assert lost == expected
    assert_acts_as_twin(chosen.walk, "walk")


def test_one_stall_does_not_cost_a_kernel_its_place(choose, clock):
    stalls = iter([0, 0, 100])  # two launches are the comparison, and the third is timed

    def walk(*call):
        clock.now += next(stalls, 0)
        return METAL.walk(*call)

    assert choose(walk=walk)[1] == []


def test_a_lattice_wider_than_a_simd_group_is_walked_by_the_twin(choose):
    shapes = replace(SMALL, rows=1, top_k=MAX_CANDIDATES + 1)
    chosen, lost = choose(shapes)
    assert lost == ["walk"]
    assert_acts_as_twin(chosen.walk, "walk", shapes)


@combinations(name=NAMES, shapes=[SMALL, HALVED])
def test_a_compiled_twin_agrees_with_the_plain_one(compiled, name, shapes):
    assert_acts_as_twin(mx.compile(vars(TWINS)[name]), name, shapes)


@pytest.mark.parametrize("rows", [4, 8])
def test_the_check_builds_each_kernel_for_any_number_of_rows(rows):
    def builds(rows):
        calls = examples(replace(SMALL, rows=rows, top_k=16))
        return {
            translate(Launch.of(found)).text
            for name in NAMES
            for call in calls[name]
            for found in primitives(vars(METAL)[name], *call)
        }

    checked = builds(rows)
    for others in (1, 7, 8, 21):
        assert builds(others) == checked


@pytest.fixture
def sampling_on_metal(choose, monkeypatch):
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: False)
    choice.choose_top_ks.cache_clear()
    yield
    choice.choose_top_ks.cache_clear()


def test_the_samplers_k_is_rounded_up_to_a_size_that_was_built_at_load(
    sampling_on_metal, monkeypatch
):
    sizes, logits = [], mx.random.normal((1, VOCAB), key=mx.random.key(0))
    monkeypatch.setattr(choice, "top_k", lambda x, k: sizes.append(k) or METAL.top_k(x, k))
    Decoder(tiny_target())
    assert sizes == [20, 64]
    for k in (1, 20, 21, 64, 65):
        got, expected = choice.best_of_rows(logits, k), TWINS.top_k(logits, k)
        assert all(map(mx.array_equal, got, expected))
    assert sizes[2:] == [20, 20, 64, 64]


def test_the_sampler_does_not_get_a_wrong_kernel(sampling_on_metal, monkeypatch):
    monkeypatch.setattr(choice, "top_k", lambda logits, k: METAL.top_k(-logits, k))
    with pytest.warns(RuntimeWarning, match="top_k disagrees"):
        assert_acts_as_twin(choice.best_of_rows, "top_k")
