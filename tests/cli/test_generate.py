import json
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import make_prompt_cache, save_prompt_cache
from mlx_lm.sample_utils import make_logits_processors

from dflash2_mlx.cli import generate as command
from dflash2_mlx.cli.parser import parse
from dflash2_mlx.target.caches import Recurrent
from dflash2_mlx.target.probe import probe
from tests.support import CHECKPOINTS, edit_json
from tests.support.soak import sized
from tests.support.tiny import save_target

pytestmark = pytest.mark.usefixtures("probed_once")


@pytest.fixture
def received(monkeypatch):
    """The arguments that the command hands to the library."""
    arguments, real_prompt, real_start = {}, command._prompt, command.start_alone

    def prompt(args, model, *others):
        whole, rendered = real_prompt(args, model, *others)
        arguments["prompt"] = model.tokenizer.decode(whole.tokens)
        return whole, rendered

    def start(decoder, prompt, settings, *caches):
        arguments.update(vars(settings), draft_model=decoder.drafter)
        prompt = sized(prompt.tokens[-4:], soak=prompt)
        return real_start(decoder, prompt, replace(settings, max_tokens=2), *caches)

    monkeypatch.setattr(command, "_prompt", prompt)
    monkeypatch.setattr(command, "start_alone", start)
    return arguments


def test_stdout_is_mlx_lms_text_and_nothing_else(dflash2, pair_flags, target_folder):
    code, out, err = dflash2("generate", *pair_flags, "-p", "hi", "-m", 20, "--presence-penalty", 2)
    model, tokenizer = mlx_lm.load(str(target_folder))
    messages = [{"role": "user", "content": "hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    processors = make_logits_processors(presence_penalty=2)
    text = mlx_lm.generate(model, tokenizer, prompt, max_tokens=20, logits_processors=processors)
    assert (code, out) == (0, f"{text}\n")
    assert all(part in err for part in ("20 tokens at", "acceptance length", "peak memory"))
    assert dflash2("generate", *pair_flags, "-p", "hi", "-m", 2, "--verbose", "F")[2] == ""


def test_help_does_not_load_mlx():
    for name in ([], ["generate"], ["chat"], ["bench"], ["quantize"], ["models"]):
        python = [sys.executable, "-X", "importtime", "-m", "dflash2_mlx"]
        result = subprocess.run([*python, *name, "--help"], capture_output=True, text=True)
        imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
        assert result.stdout.startswith("usage: dflash2")
        assert "argparse" in imported
        assert not imported & {"mlx", "mlx_lm", "numpy"}


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_we_know_every_flag_of_mlx_lm(dflash2, name):
    theirs = import_module(f"mlx_lm.{name}").setup_arg_parser()._option_string_actions
    usage = dflash2(name, "--help")[1].replace(",", " ").split()
    assert set(theirs) <= set(usage)


def test_the_prompt_reaches_the_template_as_typed(dflash2, pair_flags, received):
    flags = ["--system-prompt", "Be brief.", "--chat-template-config", '{"enable_thinking": false}']
    text = 'é print("a\\n") {{ x }}'
    assert (
        dflash2("generate", *pair_flags, *flags, "-p", "-", stdin=text.encode("utf-8-sig"))[0] == 0
    )
    assert received["prompt"] == (
        f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    dflash2("generate", *pair_flags, "-p", text, "--ignore-chat-template")
    assert received["prompt"] == text
    dflash2("generate", *pair_flags, "-p", text, "--prefill-response", "Sure")
    assert received["prompt"].endswith("</think>\n\nSure")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (1.0, 0.95, 20)),
        (["--top-k", "5"], (1.0, 0.95, 5)),
        (["--temp", "0", "--top-p", "1", "--top-k", "0"], (0.0, 1.0, 0)),
    ],
)
def test_only_typed_flags_override_the_models_sampling(
    dflash2, pair_flags, target_folder, received, flags, expected
):
    config = CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit" / "generation_config.json"
    (target_folder / config.name).write_bytes(config.read_bytes())
    dflash2("generate", *pair_flags, "-p", "hi", *flags)
    sampler = received["sampler"]
    assert (sampler.temp, sampler.top_p, sampler.top_k) == expected


@pytest.mark.parametrize(
    ("flags", "block_size"),
    [
        ([], "auto"),
        (["--block-size", "auto"], "auto"),
        (["--block-size", 9], 9),
        (["--num-draft-tokens", 2], 3),
    ],
)
def test_block_size(dflash2, pair_flags, received, flags, block_size):
    dflash2("generate", *pair_flags, "-p", "hi", "--draft-bits", 8, *flags)
    assert (received["block_size"], received["draft_model"].fc.bits) == (block_size, 8)


def test_a_flag_without_effect_draws_a_warning(dflash2, pair_flags, received):
    flags = ["generate", *pair_flags, "-p", "hi", "--top-k", 5, "--proposal", "walk"]
    assert "warning: --top-k has no effect unless --temp is above 0" in dflash2(*flags)[2]
    assert "warning" not in dflash2(*flags, "--temp", 1)[2]
    assert received["proposal"] == "walk"


def test_plain_decoding(dflash2, pair_flags, received):
    assert dflash2("generate", *pair_flags, "-p", "hi", "--no-draft")[0] == 0
    assert (received["block_size"], received["draft_model"]) == (1, None)


def test_with_no_drafter_drafts_are_copied(dflash2, pair_flags, received, monkeypatch):
    def run(*flags):
        code, _, err = dflash2("generate", *pair_flags[:2], "-p", "hi", *flags)
        return code, received["proposal"], received["block_size"], "copied from the context" in err

    assert run() == (0, "copy", "auto", True)
    assert run("--block-size", 5) == (0, "copy", 5, True)
    assert run("--proposal", "copy") == (0, "copy", "auto", False)
    assert run("--no-draft") == (0, None, 1, False)
    monkeypatch.setattr(Recurrent, "keep", lambda *_: None)  # the model fails the probe
    monkeypatch.setattr("dflash2_mlx.target.target.probe", probe)
    assert run() == (0, None, 1, False)
    assert run("--proposal", "copy")[0] == 1


def test_an_effort_maps_to_the_templates_nearest_level(dflash2, pair_flags, received):
    def prompt(effort):
        config = json.dumps({"reasoning_effort": effort})
        assert (
            dflash2("generate", *pair_flags, "-p", "hi", "--chat-template-config", config)[0] == 0
        )
        return received["prompt"]

    assert prompt("high") == prompt("xhigh") != prompt("low")


@pytest.mark.parametrize("name", [["generate", "-p", "hi"], ["chat"]], ids=str)
def test_an_argument_of_the_template_is_no_variable(dflash2, pair_flags, name):
    config = '{"add_generation_prompt": false}'
    code, _, err = dflash2(*name, *pair_flags, "--chat-template-config", config, stdin=b"hi\n")
    assert code == 1
    assert "add_generation_prompt is not a variable" in err


def test_a_reply_runs_to_the_context_limit(dflash2, tmp_path):
    folder = save_target(tmp_path / "short", max_position_embeddings=320)
    (folder / "generation_config.json").write_text("{}")
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    flags = ["generate", "--model", folder, "--ignore-chat-template", "-p"]
    code, _, err = dflash2(*flags, "x" * 20)
    assert code == 0
    assert "context limit.\n300 tokens at" in err
    code, _, err = dflash2(*flags, "x" * 320)
    assert code == 1
    assert "320 tokens, and the model's context holds 320" in err


def test_a_long_prompt_shows_progress_on_stderr(dflash2, pair_flags):
    flags = ["--ignore-chat-template", "-m", 1, "--prefill-step-size", 400]
    _, out, err = dflash2("generate", *pair_flags, *flags, "-p", "x" * 1100)
    assert "1100/1100" in err
    assert len(out) < 20


def test_seed_and_extra_end_tokens(dflash2, pair_flags):
    def text(*flags):
        flags = ["--ignore-chat-template", "-m", sized(16, soak=30), "--temp", 1, *flags]
        return dflash2("generate", *pair_flags, "-p", "hi", *flags)[1]

    first = text("--seed", 2)
    assert first == text("--seed", 2) != text("--seed", 1)
    letter = next(char for char in first[3:] if char.isascii() and char.isalpha())
    assert text("--seed", 2, "--extra-eos-token", letter) == f"{first.partition(letter)[0]}\n"


def test_a_prompt_cache_file(dflash2, pair_flags, target_folder, tmp_path):
    model, tokenizer = mlx_lm.load(str(target_folder))
    start = [{"role": "user", "content": "A long text."}]
    tokens = tokenizer.apply_chat_template(start, continue_final_message=True)
    cache, file = make_prompt_cache(model), str(tmp_path / "cache.safetensors")
    model(mx.array([tokens]), cache=cache)
    metadata = {"model": str(target_folder), "tokenizer_config": json.dumps({})}
    save_prompt_cache(file, cache, metadata)

    cached = dflash2(
        "generate", *pair_flags[2:], "-p", " Why?", "-m", 9, "--prompt-cache-file", file
    )
    assert cached[:2] == dflash2("generate", *pair_flags, "-p", "A long text. Why?", "-m", 9)[:2]
    code, _, err = dflash2("generate", "--model", "a/b", "-p", "x", "--prompt-cache-file", file)
    assert code == 1
    assert f"is for {target_folder}, not a/b" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image", "cat.png"], "cat.png cannot be read"),
        (["--pipeline"], "--pipeline needs several ranks"),
        (["--max-kv-size", 512], "--max-kv-size cannot be honoured"),
        (["--kv-bits", 8, "--kv-group-size", 32], "--kv-bits cannot be honoured"),
        (["--kv-group-size", 32], "--kv-group-size needs --kv-bits"),
        (["--block-size", 0], "--block-size must be a whole number from 1 to 256"),
        (["--block-size", "many"], "--block-size: invalid"),
        (["--num-draft-tokens", -1], "--num-draft-tokens must be"),
        (["--block-size", 4, "--no-draft"], "not allowed with"),
        (["--draft-bits", 4, "--no-draft"], "--draft-bits has no use"),
        (["--proposal", "copy"], "--draft-model has no use with --proposal copy"),
        (["--proposal", "tree", "--block-size", 99], "With a tree, --block-size must be"),
        (["--adapter-path", "nowhere"], "nowhere/adapter_config.json is missing"),
        (["--max-tokens", 0], "--max-tokens must be"),
        (["--temp", -1], "--temp must be"),
        (["--repetition-penalty", "nan"], "--repetition-penalty must be"),
        (["--chat-template-config", "{"], "not valid JSON"),
        (["--system-prompt", "x", "--ignore-chat-template"], "--system-prompt has no use"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "-"], "not UTF-8"),
        (["--prompt-cache-file", "nowhere.safetensors"], "nowhere.safetensors is missing"),
    ],
)
def test_refused_before_any_weights_are_downloaded(
    dflash2, hub, tmp_path, drafter_folder, flags, message
):
    hub.repositories = {"a/t": save_target(tmp_path / "t", "llama"), "a/d": drafter_folder}
    pair = ["--model", "a/t", "--draft-model", "a/d"]
    code, out, err = dflash2("generate", *pair, "-p", "hi", *flags, stdin=b"caf\xe9")
    assert code != 0
    assert message in err
    assert (out, hub.weights_downloaded) == ("", [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chat-template-config", '{"reasoning_effort": "huge"}'], "must be one of"),
        (["--extra-eos-token", "two words"], "is not one token"),
        (["--proposal", "tree"], "--proposal needs a drafter"),
        (["-qa"], "--quantize-activations needs a model in"),
    ],
)
def test_refused_for_this_model(dflash2, target_folder, flags, message):
    code, _, err = dflash2("generate", "--model", target_folder, "-p", "hi", *flags)
    assert code == 1
    assert message in err


@pytest.mark.parametrize("path", ["temp", "temp top_k/seed", "x/temp/m  two"])
def test_a_path_is_printed_as_given(dflash2, monkeypatch, tmp_path, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / path).mkdir(parents=True)
    err = dflash2("generate", "-p", "hi", "--model", path)[2]
    assert err.startswith(f"dflash2: error: {path}/config.json is missing")


def test_a_key_in_the_models_files_is_not_blamed_on_a_flag(dflash2, target_folder):
    (target_folder / "generation_config.json").write_text('{"top_p": 2}')
    err = dflash2("generate", "-p", "hi", "--model", target_folder, "--no-draft")[2]
    assert "generation_config.json: top_p must be" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate --promt hi", "no flag --promt. Did you mean --prompt?"),
        ("generate -p hi -model a/b", "no flag -model. Did you mean --model?"),
        ("serve --max_tokens=5", "no flag --max_tokens. Did you mean --max-tokens?"),
        ("launch claude --resume", "no flag --resume. The agent's own flags go after --."),
    ],
)
def test_a_mistyped_flag_is_named(dflash2, words, message):
    code, _, err = dflash2(*words.split())
    assert (code, err.count("\n")) == (2, 1)
    assert message in err


def test_a_value_may_look_like_a_flag():
    assert parse(["generate", "-p", "--why not"]).prompt == "--why not"
    assert parse(["generate", "--prompt=--why"]).prompt == "--why"
    assert parse(["generate", "-phello", "-m", "-1"]).prompt == "hello"


def test_the_reasoning_effort_reaches_the_template(dflash2, pair_flags, received):
    assert dflash2("generate", *pair_flags, "-p", "a", "--reasoning-effort", "low")[0] == 0
    assert "effort is set to low" in received["prompt"]


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_a_reasoning_budget_closes_the_reasoning(dflash2, pair_flags, name):
    flags = [name, *pair_flags, "-m", 5, *(["-p", "a"] if name == "generate" else [])]
    out = dflash2(*flags, "--reasoning-budget", 0, stdin=b"a\n")[1]
    assert out.startswith("</think>") if name == "generate" else "<think>" not in out
    assert out != dflash2(*flags, stdin=b"a\n")[1]


def test_a_flag_lets_an_end_token_end_the_reasoning(dflash2, pair_flags, received):
    dflash2("generate", *pair_flags, "-p", "a")
    assert received["steering"]().catches_end_token
    dflash2("generate", *pair_flags, "-p", "a", "--allow-end-in-reasoning")
    assert received["steering"] is None


@pytest.mark.parametrize("flags", [[], ["--ignore-chat-template"]])
def test_a_huge_prompt_is_refused_before_it_is_tokenized_whole(dflash2, pair_flags, flags):
    code, _, err = dflash2("generate", *pair_flags, "-p", "-", *flags, stdin=b"a " * 2**20)
    assert code == 1
    assert "The prompt has at least 65," in err
