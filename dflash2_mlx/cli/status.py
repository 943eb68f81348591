"""`dflash2 status`"""

import time
from argparse import Namespace
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal as size
from rich.table import Table
from rich.text import Text

from .running import Starting, ask

Object = dict[str, Any]


def run(args: Namespace) -> None:
    try:
        status = ask(args, "/status")
    except Starting as starting:
        print(starting)
        return
    _print_models(status)
    _print_memory(status["memory"])
    _print_requests(status)
    _print_today(status["today"])


def _print_models(status: Object) -> None:
    for model in status["models"]:
        leaves = f", until {_clock(at)} if it stays idle" if (at := model["unloads_at"]) else ""
        print(f"Loaded: {model['name']}, with a context of {model['max_context']:,} tokens{leaves}")
    if (ranks := status["ranks"]) > 1:
        print(f"It runs on {ranks} ranks. The memory below is rank 0's.")
    if not status["models"]:
        print("No model is loaded.")
    if status["loading"]:
        print(status["loading"])


def _print_memory(memory: Object) -> None:
    budget = f" of {size(memory['budget_bytes'])}" if memory["budget_bytes"] else ""
    print(
        f"Memory: {size(memory['active_bytes'])}{budget} in use, {size(memory['cache_bytes'])} of "
        f"it for cached prompts. The peak was {size(memory['peak_bytes'])}."
    )


def _print_requests(status: Object) -> None:
    for request in status["requests"]:
        print(f"Running for {_duration(request['seconds'])}: {request['model']}, {_doing(request)}")
    if waiting := status["awaiting_load"]:
        print(f"Requests that wait for a load: {waiting}")
    elif not status["requests"]:
        print("No reply is running.")


def _doing(request: Object) -> str:
    work = request["work"]
    match request["state"]:
        case "reading":
            return f"{request['read_tokens']:,} of {request['tokens_to_read']:,} prompt tokens read"
        case "writing":
            speed = _figure(work["tokens_per_second"], 1)
            return f"{work['generated_tokens']:,} tokens written, at {speed} tokens/s"
    return "in the queue"


def _print_today(today: Object) -> None:
    if not today["models"]:
        print(f"No request has ended since {_clock(today['since'])}.")
        return
    # A column for each model, which leaves a narrow terminal room for long names.
    table = Table(f"Today, since {_clock(today['since'])}", box=box.MARKDOWN)
    columns = [_totals(model["totals"]) for model in today["models"]]
    for model in today["models"]:
        table.add_column(Text(model["name"]), justify="right", overflow="fold")
    for name in columns[0]:
        table.add_row(name, *(column[name] for column in columns))
    Console().print(table)


def _totals(work: Object) -> dict[str, str]:
    saved = work["saved_seconds"]
    return {
        "requests": f"{work['requests']:,}",
        "prompt tokens": f"{work['prompt_tokens']:,}",
        "cached tokens": f"{work['cached_tokens']:,}",
        "time saved": "-" if saved is None else f"about {_duration(saved)}",
        "tokens written": f"{work['generated_tokens']:,}",
        "tokens/s": _figure(work["tokens_per_second"], 1),
        "acceptance length": _figure(work["acceptance_length"], 2),
    }


def _figure(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _clock(seconds: float) -> str:
    is_today = time.localtime(seconds)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%Y-%m-%d %H:%M", time.localtime(seconds))
