"""Mutated configs and damaged files: a clear error, or a drafter that works."""

import copy
import json
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from dflash2_mlx import DFlashError, load_drafter, stream_generate
from tests.support import layouts
from tests.support.scripted import plain_reply, tokens_of
from tests.support.soak import sized
from tests.support.tiny import as_dspark, save_drafter, save_head, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")

MODEL = tiny_target("qwen3_5")
SCALARS = st.sampled_from(
    [
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        3,
        64,
        2**20,
        2**31,
        10**400,
        0.5,
        1e30,
        float("nan"),
        "",
        "yarn",
    ]
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.just("type"), SCALARS)
DELETE = object()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return layouts.read(save_drafter(tmp_path_factory.mktemp("damage") / "drafter"))


@pytest.fixture(scope="module")
def files(original, tmp_path_factory):
    folder = layouts.write(
        tmp_path_factory.mktemp("files"), original[0], layouts.quantized(original[1])
    )
    layouts.write_gguf(folder / "drafter.gguf", *original, "Q8_0")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@cache
def plain_tokens():
    return tokens_of(plain_reply(MODEL, [1, 2], 4))


def assert_refused_or_exact(path):
    """The drafter, if it loads and runs."""
    try:
        drafter = load_drafter(path, bits=None)
        got = list(stream_generate(MODEL, tiny_tokenizer(), [1, 2], 4, drafter))
    except DFlashError as error:
        assert str(path) in str(error) or "does not fit" in str(error)
        assert len(str(error)) < 1000
        return None
    assert tokens_of(got) == plain_tokens()
    return drafter


@settings(max_examples=sized(150, soak=400))
@given(data=st.data(), value=VALUES | st.just(DELETE))
def test_mutated_configs(original, data, value):
    base, tensors = original
    yarn = base | {
        "rope_parameters": {"rope_theta": 1e4, "type": "yarn", "factor": 2, "beta_fast": 9}
    }
    dialects = [base, yarn, layouts.older_keys(base), layouts.speculators(base)]
    check_mutation(data.draw(st.sampled_from(dialects)), tensors, data, value)


@pytest.fixture(scope="module", params=["mtp", "mtp with experts", "dspark"])
def other_kind(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kind") / "drafter"
    if request.param == "dspark":
        return save_drafter(folder, **as_dspark())
    rope = {"rope_theta": 1e4, "rope_type": "default", "partial_rotary_factor": 0.25}
    family = "qwen3_5" if request.param == "mtp" else "qwen3_5_moe"
    return save_head(folder, family, rope_parameters=rope)


@settings(max_examples=sized(40, soak=400))
@given(data=st.data(), value=VALUES | st.just(DELETE))
def test_mutated_configs_of_other_kinds(other_kind, data, value):
    check_mutation(*layouts.read(other_kind), data, value)


@settings(max_examples=sized(15, soak=150))
@given(data=st.data(), byte=st.integers(0, 255))
def test_cut_and_damaged_weights_of_other_kinds(other_kind, data, byte):
    files = {path.name: path.read_bytes() for path in other_kind.iterdir()}
    content = bytearray(files[name := "model.safetensors"])
    place = data.draw(st.integers(0, 7 + int.from_bytes(content[:8], "little")))
    content[place] = byte
    with tempfile.TemporaryDirectory() as folder:
        assert_refused_or_exact(damaged(folder, files, name, content))
        with pytest.raises(DFlashError, match=name):
            load_drafter(damaged(folder, files, name, files[name][: -place - 1]))


def places(section):
    for key, value in section.items():
        yield section, key
        if isinstance(value, dict):
            yield from places(value)


def check_mutation(config, tensors, data, value):
    config = copy.deepcopy(config)
    section, key = data.draw(st.sampled_from(list(places(config))))
    if value is DELETE:
        del section[key]
    else:
        section[key] = value
    with tempfile.TemporaryDirectory() as folder:
        assert_refused_or_exact(layouts.write(Path(folder), config, tensors))


def damaged(folder, files, name, content):
    for other in ("config.json", "model.safetensors"):
        Path(folder, other).write_bytes(files[other])
    Path(folder, name).write_bytes(content)
    return Path(folder, name if name.endswith(".gguf") else "")


@given(
    name=st.sampled_from(["config.json", "model.safetensors", "drafter.gguf"]),
    share=st.floats(0, 1),
)
def test_a_cut_file_is_always_refused(files, name, share):
    # A GGUF may end in up to 31 bytes of padding.
    content = files[name][: int((len(files[name]) - 32) * share**4)]
    with tempfile.TemporaryDirectory() as folder, pytest.raises(DFlashError, match=name):
        load_drafter(damaged(folder, files, name, content))


@settings(max_examples=sized(60, soak=150))
@given(data=st.data(), byte=st.integers(0, 255))
def test_a_damaged_safetensors_header_never_changes_a_weight(files, data, byte):
    content = bytearray(files["model.safetensors"])
    content[data.draw(st.integers(0, 7 + int.from_bytes(content[:8], "little")))] = byte
    with tempfile.TemporaryDirectory() as folder:
        drafter = assert_refused_or_exact(damaged(folder, files, "model.safetensors", content))
        if drafter is not None:
            whole = damaged(folder, files, "model.safetensors", files["model.safetensors"])
            expected = dict(tree_flatten(load_drafter(whole, bits=None).parameters()))
            assert all(
                mx.array_equal(v, expected[k]) for k, v in tree_flatten(drafter.parameters())
            )


@settings(max_examples=sized(60, soak=200))
@given(data=st.data(), byte=st.sampled_from([0, 1, 9, 127, 255]))
def test_a_damaged_gguf_header(files, data, byte):
    content = bytearray(files["drafter.gguf"])
    tensors_start = content.index(b"mask_token_id")
    place = st.integers(0, 900) | st.integers(tensors_start, tensors_start + 2000)
    content[data.draw(place)] = byte
    with tempfile.TemporaryDirectory() as folder:
        assert_refused_or_exact(damaged(folder, files, "drafter.gguf", content))


@pytest.mark.parametrize("text", ["[" * 100_000, json.dumps({"dflash_config": 3}), "\0\1\2"])
def test_configs_that_are_no_config(files, tmp_path, text):
    with pytest.raises(DFlashError, match=r"config\.json"):
        load_drafter(damaged(tmp_path, files, "config.json", text.encode()))
