"""`dflash2 bench`"""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from rich.console import Console

from ..config import ModelConfig
from ..errors import DFlashError
from ..system.files import write_whole
from ..tools.bench.benchmark import Benchmark
from ..tools.bench.config import BenchConfig
from ..tools.bench.measure import Run
from .flags import config_of
from .printing import note, note_small_pair, progress_bar


def run(args: Namespace) -> None:
    config = config_of(BenchConfig, args)
    # These three flags mean something else here, and are the benchmark's.
    model = config_of(ModelConfig, args, draft_model=None, block_size=None, max_tokens=None)
    path = None if args.json is None else _json_path(args)
    note_small_pair(args, model)
    benchmark = Benchmark(config, model, partial(note, args), _with_progress)
    report, setting = benchmark.run(), benchmark.setting()
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    Console(width=200, markup=False, emoji=False).print(*report.tables)
    for line in report.closing_lines:
        print(line)
    if path:
        saved = {"setting": setting, "flags": vars(args), **report.results}
        write_whole(path, json.dumps(saved, indent=1) + "\n")


def _json_path(args: Namespace) -> Path:
    path = Path(args.json).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise DFlashError(f"--json must name a file in an existing folder, not {args.json!r}.")
    if args.prompts and path.resolve() == Path(args.prompts).expanduser().resolve():
        raise DFlashError("--json would replace the --prompts file. Choose another name.")
    return path


def _with_progress(runs: Iterable[Run], total: int) -> Iterator[Run]:
    # Refreshed by hand, as a drawing thread would disturb the timing.
    with progress_bar(auto_refresh=False) as bar:
        yield from bar.track(runs, total, description="Measuring")
