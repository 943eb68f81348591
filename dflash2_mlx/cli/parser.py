"""Every command's flags. Names are mlx-lm's; a flag left to the model is None."""

import argparse
import json
import re
from collections.abc import Callable, Container
from difflib import get_close_matches
from functools import cache
from importlib.metadata import version
from typing import Any

from ..agents.setup import rows
from ..config import EFFORTS, ModelConfig
from .examples import KeepingExamples, examples_of
from .server_flags import add_client_flags, add_config_flag, add_folder_flag, add_server_flags

AddFlag = Callable[..., argparse.Action]

_PENALTIES = {
    "repetition": "divide the logits of recent tokens by this",
    "presence": "subtract this from the logits of recent tokens",
    "frequency": "subtract this for each recent use of a token",
}
_REPLY_PENALTIES = {
    "presence": "subtract this from the logits of the reply's tokens",
    "frequency": "subtract this for each use of a token in the reply",
}


class Parser(argparse.ArgumentParser):
    """Names a mistyped flag first. argparse would blame a required flag that is then missing, or
    read `-model` as `-m odel`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._subparsers:
            for word in args:
                self._refuse_unknown_flag(word.partition("=")[0])
        return super().parse_known_args(args, namespace)

    def long_flags(self, but: Container[str]) -> dict[str, argparse.Action]:
        """By their names, without the leading dashes."""
        flags = self._option_string_actions.items()
        return {name[2:]: flag for name, flag in flags if name[1] == "-" and flag.dest not in but}

    def exclusive_groups(self) -> list[list[str]]:
        groups = self._mutually_exclusive_groups
        return [[flag.dest for flag in group._group_actions] for group in groups]

    def _refuse_unknown_flag(self, word: str) -> None:
        known, name = self._option_string_actions, "--" + word.lstrip("-")
        is_flag = re.fullmatch(r"--\w[\w-]*", word) or (word.startswith("-") and name in known)
        if not is_flag or word in known:
            return
        message = f"{self.prog}: error: there is no flag {word}."
        if close := get_close_matches(name, known, n=1, cutoff=0.85):
            message += f" Did you mean {close[0]}?"
        if self.get_default("agent_arguments") is not None:
            message += " The agent's own flags go after --."
        self.exit(2, f"{message} See `{self.prog} --help`.\n")


def parse(argv: list[str]) -> argparse.Namespace:
    if argv[:1] != ["launch"] or "--" not in argv:
        return build_parser().parse_args(argv)
    end = argv.index("--")  # by hand, as argparse's treatment of it varies with Python's version
    flags = vars(build_parser().parse_args(argv[:end]))
    return argparse.Namespace(**flags | {"agent_arguments": argv[end + 1 :]})


def build_parser() -> Parser:
    parser = Parser(prog="dflash2", description="DFlash 2 speculative decoding on MLX.")
    parser.add_argument("--version", action="version", version=version("dflash2-mlx"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples_of(name),
            formatter_class=KeepingExamples,
            allow_abbrev=False,  # abbreviations would break whenever a release adds a flag
        )

    generate = command("generate", "Reply to one prompt.")
    _add_prompt_flags(generate)
    _add_generation_flags(generate)
    _add_generation_flags(command("chat", "Hold a conversation. Ctrl-C stops a reply; q quits."))
    _add_serve_flags(
        command("serve", "Serve OpenAI's, Anthropic's and Ollama's APIs. Flags are defaults.")
    )
    _add_launch_flags(
        command("launch", "Run a coding agent on the server, starting one if needed.")
    )
    _add_service_flags(command("service", "Keep the server running, as a launchd agent."))
    add_client_flags(command("status", "Show the server's models, memory, replies and totals."))
    unload = command("unload", "Free the memory of a server's model, until its next request.")
    unload.add_argument("name", nargs="?", metavar="MODEL", help="its name (default: all)")
    add_client_flags(unload)
    _add_bench_flags(command("bench", "Time DFlash 2 beside plain mlx-lm and the official loop."))
    _add_tune_flags(command("tune", "Teach the drafter your language, code and model."))
    _add_quantize_flags(command("quantize", "Write a quantized copy of a drafter."))
    command("doctor", "Check the kernels and the loop on this machine. Downloads nothing.")
    command("models", "List the models on disk, and those whose drafter is found by itself.")
    _add_pull_flags(command("pull", "Download a model and its drafter."))
    _add_rm_flags(command("rm", "Remove a downloaded model and its drafter, after asking."))
    cache = command("cache", "Show the saved prompts and measurements, or remove them.")
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove them")
    add_folder_flag(cache.add_argument)
    add_config_flag(cache.add_argument)
    completion = command("completion", "Print a script that completes commands and flags.")
    completion.add_argument("shell", choices=["zsh", "bash", "fish"])
    return parser


@cache
def serve_parser() -> Parser:
    """`serve`'s flags, which are the keys of the settings file too. None of them may have a
    default, or it would beat the file."""
    _add_serve_flags(parser := Parser())
    return parser


def _add_generation_flags(parser: Parser) -> None:
    _add_model_flags(parser)
    _add_drafting_flags(parser)
    add = _add_reply_flags(parser)
    _add_exact_flags(parser)
    add("--system-prompt", metavar="TEXT", help="the system message")
    add(
        "--verbose",
        type=_boolean,
        default=True,
        metavar="BOOL",
        help="false leaves out notes, prompt progress and the closing line",
    )
    _add_penalty_flags(_add_sampling_flags(parser), _PENALTIES, windowed=_PENALTIES)
    _add_cache_flags(parser)
    _add_image_flags(parser)(
        "--image",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="PNG, JPEG, WebP or GIF files that go with the first message",
    )
    _add_pipeline_flag(parser)


def _add_serve_flags(parser: Parser) -> None:
    add_server_flags(parser)
    _add_model_flags(parser)
    _add_drafting_flags(parser)
    add = _add_reply_flags(parser, "--chat-template-args")
    _add_exact_flags(parser)
    add("--chat-template", metavar="JINJA", help="a template, or its file, for the model's own")
    add("--use-default-chat-template", action="store_true", help="insist on the model's template")
    _add_penalty_flags(_add_sampling_flags(parser), _PENALTIES | _REPLY_PENALTIES, ["repetition"])
    _add_cache_flags(parser)
    _add_image_flags(parser)
    _add_pipeline_flag(parser)


def _add_launch_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s AGENT [--port N] [--print] [serve's flags] [-- the agent's arguments]"
    parser.add_argument("agent", choices=list(rows()))
    parser.add_argument("--print", action="store_true", help="show the settings, and run nothing")
    parser.set_defaults(agent_arguments=[])
    _add_serve_flags(parser)


def _add_service_flags(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> AddFlag:
        own = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        return own.add_argument

    add = action("install", "Serve now and at each login, with the flags in the settings file.")
    add_config_flag(add)
    add("--print", action="store_true", help="show the plist, and install nothing")
    action("uninstall", "Stop the server, and start it no more.")
    action("restart", "Check the settings file, and start the server anew with it.")
    add = action("logs", "Show the end of the server's log.")
    add("--follow", "-f", action="store_true", help="go on with new lines")
    add("--lines", "-n", type=int, default=50, metavar="N", help="(default: 50)")


def _add_image_flags(parser: Parser) -> AddFlag:
    add = parser.add_argument_group("images", "They need the vision extra.").add_argument
    add(
        "--max-image-pixels",
        type=int,
        metavar="N",
        help="scale larger images down to this; 0 takes none (default: that of 1,536 tokens, or "
        "more for a request that asks for high detail)",
    )
    return add


def _add_pipeline_flag(parser: Parser) -> None:
    parser.add_argument_group("several Macs", "Started by mlx.launch.").add_argument(
        "--pipeline",
        action="store_true",
        help="give each rank some of the layers (default: a part of every layer)",
    )


def _add_model_flags(parser: Parser, several_drafters: bool = False) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", help="folder or hub id (default: a small pair that runs anywhere)")
    drafter = (
        "folder, GGUF file, owner/name[/subfolder][@revision], or the known one of a kind: "
        "dflash, dspark or mtp (default: the best known drafter)"
    )
    if several_drafters:
        add("--draft-model", nargs="+", action="extend", help=f"{drafter}; name several to race")
    else:
        add("--draft-model", help=drafter)
    add(
        "--draft-bits",
        choices=["4", "8", "none"],
        help="quantize the drafter as it loads; none is as stored (default: 4 on a Mac)",
    )
    add("--no-tuned", action="store_true", help="skip the tuning that is stored for the drafter")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the model's precision (default: as stored; float32 for a small one on a CPU)",
    )
    add("--adapter-path", help="folder of LoRA weights")
    add("--trust-remote-code", action="store_true", help="run code from the model's checkpoint")
    add("--quantize-activations", "-qa", action="store_true", help="for nvfp4 and mxfp8 models")


def _add_drafting_flags(parser: Parser) -> None:
    group = parser.add_argument_group("drafting")
    group.add_argument(
        "--proposal",
        choices=["walk", "tree", "auto", "copy"],
        help="a chain, a tree, whichever pays, or copies from the context with no drafter "
        "(default: auto, but walk at a fixed block size, and copy if no drafter is known)",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--block-size",
        type=_block_size,
        metavar="N",
        help="rows verified in a cycle, 1 to 256, or auto for the fastest in each (default: auto)",
    )
    add("--num-draft-tokens", type=int, metavar="N", help="a block of N + 1")
    add("--no-draft", action="store_true", help="decode plainly, and load no drafter")


def _add_prompt_flags(parser: Parser) -> None:
    add = parser.add_argument_group("prompt").add_argument
    add("--prompt", "-p", required=True, help="the message; - reads it from standard input")
    add("--prefill-response", metavar="TEXT", help="the start of the reply")
    add("--ignore-chat-template", action="store_true", help="give the model the bare prompt")
    add("--use-default-chat-template", action="store_true", help="insist on the model's template")
    add("--prompt-cache-file", metavar="FILE", help="continue from mlx_lm.cache_prompt's file")


def _add_reply_flags(parser: Parser, *other_names_of_config: str) -> AddFlag:
    add = parser.add_argument_group("reply").add_argument
    add(
        "--chat-template-config",
        *other_names_of_config,
        type=_json_object,
        metavar="JSON",
        help="the template's variables, such as '{\"enable_thinking\": false}'",
    )
    add(
        "--max-tokens",
        "-m",
        type=int,
        metavar="N",
        help="(default: until the end token or the context limit)",
    )
    add("--extra-eos-token", nargs="+", metavar="TOKEN", help="more end tokens, as text or ids")
    add("--reasoning-effort", choices=EFFORTS, help="(default: the template's own)")
    add(
        "--reasoning-budget",
        type=int,
        metavar="N",
        help="close the reasoning after this many tokens, so that the model answers",
    )
    add(
        "--allow-end-in-reasoning",
        action="store_true",
        help="let an end token inside the reasoning end the reply; by default the model answers",
    )
    return add


def _add_sampling_flags(parser: Parser) -> AddFlag:
    description = "Defaults come from the model's generation_config.json; without one, greedy."
    add = parser.add_argument_group("sampling", description).add_argument
    add("--temp", type=float, metavar="X", help="temperature; 0 is greedy")
    add("--top-p", type=float, metavar="X", help="keep the likeliest tokens up to this mass")
    add("--top-k", type=int, metavar="N", help="keep this many tokens; 0 keeps all")
    add("--min-p", type=float, metavar="X", help="drop tokens under this share of the best")
    add("--min-tokens-to-keep", type=int, metavar="N", help="the fewest that --min-p leaves")
    add("--xtc-probability", type=float, metavar="X", help="chance to exclude the top choices")
    add("--xtc-threshold", type=float, metavar="X", help="what makes a top choice (default: 0.1)")
    add("--seed", type=int, metavar="N", help="repeat a sampled reply")
    return add


def _add_exact_flags(parser: Parser) -> None:
    description = "The same bits for any drafts, batch and cache. A reply with a seed is exact."
    group = parser.add_argument_group("exact replies", description)
    add = group.add_mutually_exclusive_group().add_argument
    add("--exact", action="store_true", default=None, help="one without a seed too")
    add("--no-exact", action="store_true", help="not even one with a seed, which can be faster")


def _add_penalty_flags(add: AddFlag, meanings: dict[str, str], windowed: Container[str]) -> None:
    for name, meaning in meanings.items():
        add(f"--{name}-penalty", type=float, metavar="X", help=meaning)
        if name in windowed:
            add(f"--{name}-context-size", type=int, metavar="N", help="recent tokens (default: 20)")


def _add_cache_flags(parser: Parser) -> None:
    add = parser.add_argument_group("cache").add_argument
    add(
        "--prefill-step-size",
        type=int,
        metavar="N",
        help=f"the most prompt tokens a pass (default: {ModelConfig.prefill_step_size})",
    )
    add("--max-kv-size", type=int, metavar="N", help="forget tokens older than this")
    add("--kv-bits", type=int, metavar="N", help="quantize the KV cache")
    add("--kv-group-size", type=int, metavar="N", help="for --kv-bits (default: 64)")
    add("--quantized-kv-start", type=int, metavar="N", help="from this token on (default: 5000)")
    add("--no-wired-limit", action="store_true", help="pin no memory, if macOS has panicked")


def _add_bench_flags(parser: Parser) -> None:
    _add_model_flags(parser, several_drafters=True)
    _add_pipeline_flag(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add(
        "--loops",
        nargs="+",
        choices=["plain", "walk", "tree", "auto", "copy", "official"],
        help="the first is the baseline (default: plain walk auto, and official if installed)",
    )
    add(
        "--block-size",
        type=int,
        nargs="+",
        metavar="N",
        help="for the loops with a fixed block (default: the drafter's own)",
    )
    add(
        "--clients",
        type=int,
        nargs="+",
        metavar="N",
        help="time batches of N prompts instead: one at a time, mlx-lm's, mlx-vlm's and ours",
    )
    add("--exact", action="store_true", help="make our loops' replies exact, to see the price")
    add("--server", action="store_true", help="time the server instead of the loops")
    add(
        "--passes",
        type=int,
        nargs="*",
        metavar="N",
        help="time only verify passes, by rows, after N tokens (default: 1000 8000 32000)",
    )
    add("--tasks", nargs="+", choices=["code", "arithmetic", "chat", "edit"], help="(default: all)")
    add("--prompts", metavar="FILE", help="your own: .json, .jsonl, or text with one on each line")
    add("--limit", type=int, metavar="N", help="only the first N prompts of each task")
    add("--sampling", nargs="+", choices=["greedy", "sampled"], help="(default: both)")
    add(
        "--context",
        type=int,
        metavar="N",
        help="pad each prompt to N tokens; with --server, the long chat (default: 4000)",
    )
    add("--turn", type=float, metavar="SECONDS", help="switch loops this often, within a reply too")
    add("--json", metavar="FILE", help="save every run, with the chip and the versions")
    add("--max-tokens", "-m", type=int, default=128, metavar="N", help="a reply (default: 128)")
    add("--repeats", type=int, default=2, metavar="N", help="runs of each prompt (default: 2)")


def _add_tune_flags(parser: Parser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--data", metavar="PATH", help="a .jsonl file as for mlx_lm.lora, or a folder of them")
    add("--list", action="store_true", help="show the stored tunings")
    add("--remove", metavar="NAME", help="remove one of those, or all")
    add = parser.add_argument
    add("--minutes", type=float, metavar="N", help="stop after this long (default: 15)")
    add("--out", metavar="DIR", help="write the adapter here (default: store it for this pair)")
    _add_model_flags(parser)
    add = parser.add_argument_group("replies", "To the questions in the data.").add_argument
    add("--max-tokens", "-m", type=int, metavar="N", help="(default: 256)")
    add("--reasoning-effort", choices=EFFORTS, help="(default: the template's own)")
    add(
        "--chat-template-config", type=_json_object, metavar="JSON", help="the template's variables"
    )
    _add_sampling_flags(parser)
    _add_pipeline_flag(parser)


def _add_quantize_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--hf-path", required=True, help="the drafter, named as for --draft-model")
    add("--mlx-path", default="mlx_model", help="the folder to write (default: mlx_model)")
    add("--q-bits", type=int, metavar="N", help="(default: 4; 8 for mxfp8)")
    add("--q-group-size", type=int, metavar="N", help="(default: 64, or the mode's own)")
    add("--q-mode", default="affine", choices=["affine", "mxfp4", "nvfp4", "mxfp8"])
    add("--quantize", "-q", action="store_true", help="implied; accepted as in mlx_lm.convert")
    add("--force", action="store_true", help="replace a drafter that is already at --mlx-path")
    add("--model", metavar="TARGET", help="also measure acceptance on it, before and after")
    add("--max-tokens", "-m", type=int, metavar="N", help="a reply, for --model (default: 128)")


def _add_pull_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="hub id, or a folder that lacks its drafter")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--draft-model", help="as for serve (default: the one that serve would choose)")
    add("--no-draft", action="store_true", help="fetch the model alone")


def _add_rm_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub id of a model, or of a drafter")
    add("--keep-drafter", action="store_true", help="remove the model alone")
    add("--yes", "-y", action="store_true", help="do not ask")


def _block_size(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid value {text!r}: give a number or auto") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('must be a JSON object, such as {"key": "value"}')
    return value


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "t", "1")
