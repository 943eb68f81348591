import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest

import dflash2_mlx
from dflash2_mlx.cli import doctor as command
from dflash2_mlx.kernels import attention_routes
from dflash2_mlx.kernels.examples import AttentionShapes, Shapes
from dflash2_mlx.kernels.gated_delta import METAL_DELTA, DeltaShapes
from dflash2_mlx.kernels.launch import on_metal
from dflash2_mlx.target import products
from dflash2_mlx.target.rows import Kept
from dflash2_mlx.tools import doctor
from dflash2_mlx.tools.link_speed import LinkSpeed
from tests.metal_on_cpu import kernels_on_cpu
from tests.support.rounding import rounding_by_rows
from tests.support.soak import SOAK, sized

ATTENTION = ["tree_attention", "8-bit attention"]
KERNELS = ["top_k", "walk", "convolve", "pair_scores", *METAL_DELTA._fields]
KERNELS += ["top_k of 20", "top_k of 64"]


@pytest.fixture
def small_shapes(monkeypatch):
    shapes = Shapes(3, 32, 2, 16, 300, 4, 8, mx.float32, mx.float32)
    monkeypatch.setattr(doctor, "_DRAFTER_SHAPES", shapes)
    monkeypatch.setattr(doctor, "_DELTA_SHAPES", DeltaShapes(2, 40, 6, 5, mx.float32))


@pytest.fixture
def gpu(monkeypatch, small_shapes):
    """The kernels alone, untimed, on the CPU runner if there is no Metal."""
    monkeypatch.setattr(doctor, "on_metal", lambda: True)
    monkeypatch.setattr(command, "on_metal", lambda: True)
    monkeypatch.setattr(doctor, "_ATTENTION_SHAPES", AttentionShapes(2, 1, 64, mx.float32))
    monkeypatch.setattr(attention_routes, "ROWS", (2, 4))
    monkeypatch.setattr(attention_routes, "best_seconds", lambda ways, *_: [3, 2, 1][: len(ways)])
    monkeypatch.setattr(doctor, "_milliseconds", lambda *_: 1.0)
    monkeypatch.setattr(command, "decoding_checks", list)
    with kernels_on_cpu() as launched:
        yield launched


def outcomes(report):
    return dict(re.findall(r"^(.+?) +(ok|FAILED) ", report, re.MULTILINE))


def test_the_report(dflash2, request):
    if not SOAK:
        request.getfixturevalue("small_shapes")
    code, out, err = dflash2("doctor")
    assert (code, err) == (0, "")
    kernels = [*KERNELS, *ATTENTION] if on_metal() else KERNELS
    assert outcomes(out) == dict.fromkeys(
        [*kernels, "noise", *doctor._LOOPS, "batch", "exact"], "ok"
    )
    assert ("There is no Metal GPU" in out) != on_metal()
    assert re.search(rf"^mlx +{mx.__version__}$", out, re.MULTILINE)
    assert len(re.findall(r"^block 4.* 48 tokens equal mlx-lm's, [1-9]", out, re.MULTILINE)) == 2
    assert "/" not in out


@pytest.mark.skipif(on_metal(), reason="Metal rounds by its own classes")
def test_the_check_of_exact_replies_names_the_rows_and_can_fail(monkeypatch, tmp_path):
    with rounding_by_rows():
        passed, detail = doctor._check_exact()
        assert passed and detail.endswith("in products of 4 to 16 rows")
        monkeypatch.setenv("DFLASH2_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(products, "best_class", lambda *_: tuple(range(1, 17)))
        passed, detail = doctor._check_exact()
        assert not passed and "a block gives other bits" in detail


def test_each_kernel_is_launched_and_compared(dflash2, gpu):
    code, out, _ = dflash2("doctor")
    assert (code, outcomes(out)) == (0, dict.fromkeys([*KERNELS, *ATTENTION, "noise"], "ok"))
    assert out.count("kernel 1.000 ms, twin 1.000 ms") == len(KERNELS)
    assert len(set(gpu)) == 9
    assert re.search(r"^tree of 4 +3000.00 +2000.00 +1000.00 +kernel$", out, re.MULTILINE)


def test_faulty_kernels_fail_and_no_path_is_shown(dflash2, gpu, monkeypatch):
    def broken(*_):
        raise RuntimeError(f"{Path('/Users/Jo Doe/mlx/utils.h')}:3: no such function")

    monkeypatch.setattr(doctor, "METAL", replace(doctor.METAL, walk=broken))
    negated = METAL_DELTA._replace(tree_delta=lambda *call: -METAL_DELTA.tree_delta(*call))
    monkeypatch.setattr(doctor, "METAL_DELTA", negated)
    monkeypatch.setitem(attention_routes.WAYS, "kernel", broken)
    code, out, err = dflash2("doctor")
    assert code == 1
    assert "failed: walk; tree_delta; tree_attention; 8-bit attention." in err
    assert re.search(r"^chain of 2 +3000.00 +2000.00 +twin$", out, re.MULTILINE)
    assert "did not run (<path>:3: no such function)" in out
    assert "disagrees with its twin" in out


def test_noise_that_is_wrong_in_its_tail_alone_fails(monkeypatch):
    def with_a_fast_logarithm(*call):
        exact = doctor.exact_gumbel(*call)
        return mx.where(exact > 14.5, mx.inf, exact)  # one token in two million

    monkeypatch.setattr(doctor, "choose_gumbel", lambda: with_a_fast_logarithm)
    assert doctor._check_noise() == (False, "the sampler's noise disagrees with its twin")


def test_wrong_text_fails(dflash2, small_shapes, monkeypatch):
    real = dflash2_mlx.stream_generate

    def shifted(model, tokenizer, prompt, *args, **options):
        return real(model, tokenizer, prompt[::-1], *args, **options)

    monkeypatch.setattr(dflash2_mlx, "stream_generate", shifted)
    monkeypatch.setattr(doctor, "_TOKENS", sized(12, soak=doctor._TOKENS))
    code, out, _ = dflash2("doctor")
    assert code == 1
    assert len(re.findall("FAILED +differs from mlx-lm at token", out)) == 3


def test_a_fault_in_trees_alone_fails(monkeypatch):
    monkeypatch.setattr(Kept, "moved_of", lambda _, written: [x[:, :, :1] for x in written])
    passed = {check.name: check.passed for check in doctor.decoding_checks()}
    assert (passed["block 4, walk"], passed["block 4, tree"]) == (True, False)


@pytest.mark.parametrize(
    ("sum_seconds", "tensor", "advice"),
    [(0.0002, "71 ms", "Tensor parallelism"), (0.0008, "147 ms", "give --pipeline")],
)
def test_the_way_that_suits_a_link_depends_on_its_sums(
    dflash2, monkeypatch, sum_seconds, tensor, advice
):
    rank = SimpleNamespace(place=SimpleNamespace(size=2, backend="ring"))
    monkeypatch.setattr(command, "joined_rank", lambda: rank)
    speed = LinkSpeed(2, sum_seconds, hand_off_seconds=0.002, bytes_per_second=1, pass_seconds=0.09)
    monkeypatch.setattr(command, "link_speed", lambda _: speed)
    report = dflash2("doctor")[1]
    assert re.search(f"tensor +{tensor}\npipeline +92 ms\n\n.*{advice}", report)
