"""What the disk saves after a restart, and what it costs a reply. Real servers with the small pair.

Run with `python -m tests.restart_benchmark`.
"""

import os
import tempfile
from contextlib import contextmanager

import httpx

from dflash2_mlx import load
from dflash2_mlx.tools.bench.prompts import bundled_texts, filler
from tests.server.process import server_process

CHAT_TOKENS, SYSTEM_TOKENS, REPLY = 4000, 1500, 48
NO_DISK = ("--prefix-cache-disk-gb", 0)


@contextmanager
def serving(*flags):
    """Gives a function from messages to a reply. The server then stops cleanly."""
    with server_process("--block-size", 8, *flags) as server:

        def ask(*messages, max_tokens=REPLY):
            turns = [{"role": role, "content": text} for role, text in messages]
            body = {"messages": turns, "temperature": 0, "max_tokens": max_tokens}
            url = f"{server.url}/v1/chat/completions"
            return httpx.post(url, json=body, timeout=600, trust_env=False).json()

        yield ask
        server.process.terminate()
        server.process.wait()


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def cached_share(reply):
    usage = reply["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]


def restart(ledger, folder):
    chat = [("user", f"{ledger}\nWhat is this list about?")]
    with serving("--prefix-cache-dir", folder) as ask:
        chat += [("assistant", text_of(ask(*chat))), ("user", "Write a function that sorts it.")]
    with serving("--prefix-cache-dir", folder) as ask:
        warm = ask(*chat)
    with serving(*NO_DISK) as ask:
        cold = ask(*chat)
    waits, acceptance = (
        [sum(each["timings"][key] for key in keys) for each in (warm, cold)]
        for keys in (("queue_seconds", "prompt_seconds"), ("acceptance_length",))
    )
    tokens = warm["usage"]["prompt_tokens"]
    print(f"Turn 2 after a restart: {cached_share(warm):.1%} of {tokens} tokens cached")
    print("  first token: {:.2f} s, and cold {:.2f} s".format(*waits))
    print("  acceptance: {:.2f}, and cold {:.2f}".format(*acceptance))
    print(f"  the cold text: {text_of(warm) == text_of(cold)}", flush=True)


def changed_system_turn(ledger):
    with serving(*NO_DISK) as ask:
        for day in ("Monday", "Friday"):
            reply = ask(("system", f"{ledger}\nToday is {day}"), ("user", "Hi"), max_tokens=1)
    print(f"A system turn whose last word changed: {cached_share(reply):.1%} cached", flush=True)


def rate_with_the_disk(folder):
    """With room for one conversation, each request sends the one before it to the disk."""
    texts, ratios = [text for task in bundled_texts().values() for text in task], []
    tight, seconds = ("--prompt-cache-size", 1), [0.0, 0.0]
    with serving(*tight, "--prefix-cache-dir", folder) as on, serving(*tight, *NO_DISK) as off:
        sides = [on, off]
        for ask in sides:
            ask(("user", "Hello"))
        for index, text in enumerate(texts):
            own = [0.0, 0.0]
            for side in (index % 2, 1 - index % 2):  # neither always goes first
                timings = sides[side](("user", text))["timings"]
                own[side] = sum(value for key, value in timings.items() if key.endswith("_seconds"))
                seconds[side] += own[side]
            ratios.append(own[1] / own[0])
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"Rate with the disk, over without: {seconds[1] / seconds[0]:.3f} ({spread})")


if __name__ == "__main__":
    tokenizer = load(draft_model=False)[1]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DFLASH2_CACHE_DIR"] = folder
        restart(tokenizer.decode(filler(tokenizer, CHAT_TOKENS)), f"{folder}/restart")
        changed_system_turn(tokenizer.decode(filler(tokenizer, SYSTEM_TOKENS)))
        rate_with_the_disk(f"{folder}/rate")
