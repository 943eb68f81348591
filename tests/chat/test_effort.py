import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.config import EFFORTS
from tests.chat.histories import prompt, template_of, user
from tests.support.formats import family_tokenizer

HI = [user("hi")]
OFF = {"enable_thinking": False}


def rendered(family, variables):
    return family_tokenizer(family).apply_chat_template(
        HI, tokenize=False, add_generation_prompt=True, **variables
    )


def levels(variable, names):
    return [{variable: name} for name in names.split()]


EXPECTED = {
    "qwen": [OFF, *levels("reasoning_effort", "low low medium xhigh xhigh xhigh")],
    "muse": levels("reasoning_strength", "low low low medium high xhigh xhigh"),
    "gpt-oss": levels("reasoning_effort", "low low low medium high high high"),
    "qwen3": [OFF, *[{}] * 6],
    "plain": [{}] * 7,
}


@pytest.mark.parametrize("family", EXPECTED)
def test_each_effort_becomes_the_nearest_that_the_template_takes(family):
    for effort, variables in zip(EFFORTS, EXPECTED[family], strict=True):
        expected = rendered(family, variables)
        assert prompt(family, HI, reasoning_effort=effort).text == expected
        assert prompt(family, HI, variables={"reasoning_effort": effort}).text == expected


@pytest.mark.parametrize("family", EXPECTED)
def test_enable_thinking_false_is_no_effort(family):
    assert prompt(family, HI, variables=OFF) == prompt(family, HI, reasoning_effort="none")


@pytest.mark.parametrize(
    ("family", "default", "effort", "variables", "expected"),
    [
        ("qwen", OFF, None, {}, OFF),
        ("qwen", OFF, "low", {}, {"reasoning_effort": "low"}),
        ("qwen", {"reasoning_effort": "high"}, "medium", {}, {"reasoning_effort": "medium"}),
        ("qwen", {}, "none", {"enable_thinking": True}, {}),
        ("qwen", {}, "high", OFF, OFF),
        ("qwen", OFF, None, {"enable_thinking": None, "reasoning_effort": None}, OFF),
        ("muse", OFF, None, {"enable_thinking": True}, {}),
        ("muse", {"reasoning_strength": "low"}, "max", {}, {"reasoning_strength": "xhigh"}),
        ("muse", {}, "low", {"reasoning_strength": "medium"}, {"reasoning_strength": "medium"}),
    ],
)
def test_a_request_beats_the_default(family, default, effort, variables, expected):
    template = ChatTemplate(family_tokenizer(family), default)
    got = template.prompt(HI, reasoning_effort=effort, variables=variables)
    assert got.text == rendered(family, expected)


def test_a_switch_with_another_name():
    template = template_of("{{ 'on' if thinking else 'off' }}")
    assert template.prompt(HI, variables={"enable_thinking": True}).text == "on"
    assert template.prompt(HI, reasoning_effort="none").text == "off"


@pytest.mark.parametrize("variables", [{"reasoning_effort": ["low"]}, {"enable_thinking": "no"}])
def test_a_value_that_means_nothing_is_refused(variables):
    with pytest.raises(DFlashError, match=f"{next(iter(variables))} must be"):
        prompt("muse", HI, variables=variables)
