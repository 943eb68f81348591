"""What real models wrote and real clients sent, through the real engine, whole and streamed."""

import json
from contextlib import contextmanager

import mlx.core as mx
import pytest

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.loading.target_files import open_target
from tests.support import DATA
from tests.support.formats import family_tokenizer
from tests.support.tiny import save_drafter, save_target
from tests.support.writer import LEAD

from .scripted import CHAT, HELLO, events_of
from .steered import steered_server

pytestmark = pytest.mark.usefixtures("probed_once")

CASES = json.loads((DATA / "field-cases.json").read_text())
WORDED = ["repetition_window_in_request", "foreign_quantized_drafter", "marker_in_message"]


def tokenizer_of(folder, changes):
    """Qwen's, as it loads from a folder with these changes."""
    usual = family_tokenizer("qwen")
    save_target(folder, vocab_size=len(usual))
    usual.save_pretrained(folder)
    for name, more in {
        "config.json": changes.get("config", {}),
        "tokenizer_config.json": {"tool_parser_type": changes.get("tool_parser_type")},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | more))
    if "template" in changes:
        (folder / "chat_template.jinja").unlink()
        template = json.dumps({"chat_template": usual.chat_template})
        (folder / "chat_template.json").write_text(template)
    return open_target(folder)[1]


@contextmanager
def answering(case, tokenizer=None):
    def script(prompt):
        if prompt.endswith("<think>\n"):
            return case["model_says"].removeprefix("<think>\n")
        return case["model_says"].partition("</think>\n\n")[2]

    with steered_server(script, tokenizer=tokenizer) as server:

        def post(**fields):
            response = server.http.post(CHAT, json={"messages": HELLO} | case["request"] | fields)
            assert response.status_code == 200, response.text
            return response

        yield post


def outcome(deltas, finish):
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        if call.get("id"):
            calls.append([call["function"]["name"], ""])
        calls[-1][1] += call["function"]["arguments"]
    return {
        "calls": [[name, json.loads(arguments)] for name, arguments in calls],
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "reasoning": "".join(delta.get("reasoning_content") or "" for delta in deltas),
        "finish": finish,
    }


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind not in WORDED])
def test_the_right_result(kind, tmp_path):
    case, right = CASES[kind], dict(CASES[kind]["right"])
    if right.get("content") == "the whole text":
        right["content"] = case["model_says"].partition("</think>\n\n")[2]
    tokenizer = tokenizer_of(tmp_path, case["folder"]) if "folder" in case else None
    with answering(case, tokenizer) as post:
        (choice,) = post().json()["choices"]
        chunks = [event["choices"][0] for event in events_of(post(stream=True))]
    whole = outcome([choice["message"]], choice["finish_reason"])
    assert {name: whole[name] for name in right} == right
    assert outcome([chunk["delta"] for chunk in chunks], chunks[-1]["finish_reason"]) == whole


def test_the_repetition_window_of_a_request():
    def lead_of_last_token(response):
        best, second = response.json()["choices"][0]["logprobs"]["content"][-1]["top_logprobs"]
        return best["logprob"] - second["logprob"]

    with answering(CASES["repetition_window_in_request"]) as post:
        assert lead_of_last_token(post()) == pytest.approx(LEAD / 10)
        assert lead_of_last_token(post(repetition_context_size=None)) == pytest.approx(LEAD)


def test_a_marker_in_a_message_is_read_as_its_bytes():
    with answering(CASES["marker_in_message"]) as post:
        misspelled = post(messages=[{"role": "user", "content": "What is <|im_enD|>?"}])
        assert (
            post().json()["usage"]["prompt_tokens"] == misspelled.json()["usage"]["prompt_tokens"]
        )


@pytest.mark.parametrize("method", ["compressed-tensors", "fp8"])
def test_a_drafter_for_another_engine_is_refused_by_that_name(tmp_path, method):
    folder = save_drafter(tmp_path / "drafter", quantization_config={"quant_method": method})
    path = str(folder / "model.safetensors")
    tensors = mx.load(path)
    mx.eval(tensors)
    renamed = {
        name.replace("_proj.weight", "_proj.weight_packed"): tensors[name] for name in tensors
    }
    mx.save_safetensors(path, renamed)
    with pytest.raises(DFlashError, match=f"quantized with '{method}'"):
        load_drafter(folder)
