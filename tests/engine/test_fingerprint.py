"""Which saved points a model may use: its own, with any drafter, and those of earlier releases."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine.disk import fingerprint as fingerprints
from dflash2_mlx.engine.disk import migration, points
from dflash2_mlx.engine.disk.file import unchecked_notes
from dflash2_mlx.engine.disk.fingerprint import fingerprint
from dflash2_mlx.engine.disk.folder import Folder
from dflash2_mlx.target.options import CacheOptions
from tests.server.assembled import served_with
from tests.support import DATA
from tests.support.tiny import (
    as_laguna,
    random_prompt,
    save_drafter,
    save_target,
    tiny_drafter,
    tiny_head,
    tiny_target,
)

from .running import Recorded, running
from .test_disk import HISTORY, ROOMY, cold_text, lengths
from .test_prefix_cache import FIRST, SECOND, turn, with_lattices

pytestmark = pytest.mark.usefixtures("probed_once")

MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
NARROW = {"num_key_value_heads": 1, "head_dim": 8, "linear_value_head_dim": 4}


def negate(model):
    """As a LoRA and its negation differ. No sum of a row's or a column's bits shows it."""
    model.layers[0].mlp.up_proj.weight *= -1


def test_whatever_changes_the_targets_caches_changes_its_fingerprint(monkeypatch):
    def of(change=lambda model: None, drafter=None, settings=None, **options):
        change(model := tiny_target())
        return fingerprint(Decoder(model, drafter), CacheOptions(**options), settings).target

    def one_weight(model):
        weight = model.layers[2].mlp.up_proj.weight
        weight[77, 33] = weight[77, 33] * 1.000001

    def with_another(name, value):
        with monkeypatch.context() as patch:
            patch.setattr(fingerprints, name, value)
            return of()

    others = [
        of(one_weight),
        of(negate),
        of(lambda model: model.set_dtype(mx.bfloat16)),
        of(kv_bits=8),
        of(kv_bits=8, quantized_kv_start=0),
        of(max_kv_size=99),
        of(settings={"rope_theta": 5}),
        with_another("version", lambda _: "0.0.1"),
        with_another("ARITHMETIC", 0),
    ]
    assert of() == of(drafter=tiny_drafter())
    assert len({of(), *others}) == len(others) + 1


@pytest.mark.parametrize(
    "make",
    [
        tiny_drafter,
        tiny_head,
        lambda: tiny_drafter(**as_laguna(attention_sink_bias=True, has_mask_embedding=True)),
    ],
)
def test_a_drafters_weight_is_in_the_fingerprint_just_if_it_changes_the_context(make):
    decoder = Decoder(tiny_target("qwen3_5"), drafter := make())
    features = mx.random.normal((5, 64 * len(decoder.proposer.layer_ids)), key=mx.random.key(0))

    def now():
        (state := decoder.proposer.new_state()).observe(random_prompt(5), features)
        state.catch_up()
        context = [each.sum().item() for each in state.arrays]
        return fingerprint(decoder, CacheOptions(), None), context

    outcomes, before = set(), now()
    for name, weight in tree_flatten(drafter.parameters()):
        drafter.update(tree_unflatten([(name, weight + 0.1)]))
        outcomes.add(tuple(a == b for a, b in zip(before, now(), strict=True)))
        drafter.update(tree_unflatten([(name, weight)]))
    assert outcomes == {(True, True), (False, False)}


def test_a_drafters_layout_is_in_the_fingerprint():
    rope = {"rope_theta": 500.0, "rope_type": "default"}
    changes = [{}, {"bits": 8}, {"target_layer_ids": [0, 1, 3]}, {"rope_parameters": rope}]
    changes += [{"sliding_window": 8}, {"rms_norm_eps": 0.1}]
    changes += [{"partial_rotary_factor": 0.5}, {"is_neox_style": False}]
    decoders = [Decoder(tiny_target(), tiny_drafter(**each)) for each in changes]
    assert len({fingerprint(each, CacheOptions(), None) for each in decoders}) == len(changes)


@pytest.mark.parametrize("later", [lambda: tiny_drafter(bits=8, **MIXED), tiny_head, lambda: None])
def test_another_drafter_keeps_the_targets_kv_and_then_its_own_context(
    tmp_path, monkeypatch, later
):
    def run(drafter, *jobs):
        with running(lambda: Decoder(tiny_target("qwen3_5"), drafter()), disk=disk) as engine:
            for job in jobs[:-1]:
                job.on(engine)
            return with_lattices(jobs[-1], engine) if drafter() else (jobs[-1].on(engine), 0)

    def second(**settings):
        return turn(FIRST, SECOND, **settings, **({} if later() else {"proposal": "copy"}))

    monkeypatch.setattr(points, "_SEGMENT", 16)
    disk = tmp_path, ROOMY
    _, first_scores = run(tiny_drafter, turn(FIRST))
    (changed, scores), (again, scores_again) = run(later, second()), run(later, second())
    assert (changed.cached, changed.tokens) == (HISTORY, cold_text(changed))
    assert (again.cached, again.tokens) == (HISTORY + len(SECOND), changed.tokens)
    np.testing.assert_allclose(scores_again, scores, atol=1e-4)
    np.testing.assert_allclose(run(tiny_drafter, turn(FIRST))[1], first_scores, atol=1e-4)


def test_deleting_a_conversation_removes_an_earlier_drafters_context_too(tmp_path, monkeypatch):
    monkeypatch.setattr(points, "_SEGMENT", 16)
    for drafter in (tiny_drafter(**MIXED), None):
        with running(
            lambda own=drafter: Decoder(tiny_target(), own), disk=(tmp_path, ROOMY)
        ) as engine:
            job = Recorded(FIRST, block_size=1).on(engine).job
            if not drafter:
                assert lengths(Folder(tmp_path), "context")
                job.retention.delete()
    assert Folder(tmp_path).names() == []


def just_used(fixture, tmp_path):
    """A copy whose files are new, so that they have not expired."""
    return Folder(shutil.copytree(DATA / fixture, tmp_path / fixture, copy_function=shutil.copy))


def fixture_decoder(change=lambda model: None):
    change(model := tiny_target("qwen3_5", **NARROW))
    return Decoder(model, tiny_drafter(**MIXED, **NARROW))


def test_format_1_still_opens_and_then_only_for_the_model_that_adopted_it(tmp_path):
    """The folder was written with `fixture_decoder`, for this prompt."""
    disk = just_used("prefixes-format-1", tmp_path).path, 0
    with running(fixture_decoder, disk=disk) as engine:
        warm, warm_scores = with_lattices(Recorded(random_prompt(530)), engine)
    with running(fixture_decoder) as engine:
        cold, cold_scores = with_lattices(Recorded(random_prompt(530)), engine)
    assert (warm.cached, warm.tokens) == (529, cold.tokens)
    np.testing.assert_allclose(warm_scores, cold_scores, atol=2e-3)

    twins = fixture_decoder(), fixture_decoder(negate)
    assert len({migration._fingerprint(each, CacheOptions(), None) for each in twins}) == 1
    with running(lambda: fixture_decoder(negate), disk=disk) as engine:
        assert Recorded(random_prompt(530), max_tokens=1).on(engine).cached == 0


def test_format_1_is_adopted_with_a_mask_row_but_not_with_a_rope_that_it_passed_over():
    def found_by(decoder):
        return migration._fingerprint(decoder, CacheOptions(), None)

    usual, partial = (
        Decoder(tiny_target(), tiny_drafter(partial_rotary_factor=share)) for share in (1, 0.5)
    )
    then = found_by(usual)
    usual.drafter.mask_embedding = mx.ones(64)
    assert found_by(usual) == then != found_by(partial)


@pytest.mark.parametrize("format", ["1", "2"])
def test_what_serve_saved_in_each_format_is_found(tmp_path, monkeypatch, format):
    """Both folders were written by `dflash2 serve`, with these flags and for this prompt."""

    def reply_with(*more):
        engine = served_with(*flags, *more).engine
        job = Recorded(random_prompt(530), top_logprobs=0, max_tokens=1)
        job._on_update = lambda _: job.blocks and engine.stop()
        engine.submit([job.job])
        engine.run()
        return job

    monkeypatch.setattr("dflash2_mlx.server.assembly.version", lambda _: "0.32.2")
    monkeypatch.setattr(fingerprints, "version", lambda _: "0.32.5")
    folder = just_used(f"served-prefixes-{format}", tmp_path)
    flags = ["--model", save_target(tmp_path / "target", "qwen3_5", **NARROW)]
    flags += ["--draft-model", save_drafter(tmp_path / "drafter", **NARROW)]
    warm, cold = reply_with("--prefix-cache-dir", folder.path), reply_with()
    assert (warm.cached, cold.cached, warm.tokens) == (529, 0, cold.tokens)
    assert warm.emitted[0].logprob == pytest.approx(cold.emitted[0].logprob, abs=1e-4)
    saved = [name for name in folder.names() if name.kind == "point"]
    assert {unchecked_notes(folder.path_of(name))["format"] for name in saved} == {format, "2"}
