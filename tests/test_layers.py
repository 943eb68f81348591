"""Imports point one way through the package."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import those before it.
LAYERS = [
    *["errors", "versions", "checks", "config", "overlap", "system", "kernels", "drafter"],
    *["target", "ranks", "images", "sampling", "proposers", "planning", "decoding", "loading"],
    *[
        "generation",
        "batch",
        "chat",
        "loaded",
        "tuning",
        "agents",
        "engine",
        "server",
        "tools",
        "cli",
        "__main__",
    ],
]


def imports():
    """For each module, those of ours that it imports when it runs."""
    found = {}
    for folder, prefix in [
        ("dflash2_mlx", []),
        ("server", ["dflash2_mlx"]),
        ("tools", ["dflash2_mlx"]),
    ]:
        for path in (ROOT / folder).rglob("*.py"):
            *package, name = [*prefix, *path.relative_to(ROOT).with_suffix("").parts]
            tree = ast.parse(path.read_text(encoding="utf-8"))
            tree.body = [
                n
                for n in tree.body
                if "TYPE_CHECKING" not in ast.dump(getattr(n, "test", ast.Pass()))
            ]
            nodes = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
            names = {
                resolve_name("." * n.level + (n.module or ""), ".".join(package)) for n in nodes
            }
            found[".".join([*package, name])] = {n for n in names if n.startswith("dflash2_mlx.")}
    return found


def test_no_import_points_down_or_runs_in_a_circle():
    graph = imports()
    del graph["dflash2_mlx.__init__"]
    assert "dflash2_mlx.server.assembly" in graph["dflash2_mlx.cli.serve"]
    for module, imported in graph.items():
        for other in imported:
            own, theirs = (LAYERS.index(name.split(".")[1]) for name in (module, other))
            assert theirs <= own, f"{module} imports {other}"
    TopologicalSorter(graph).prepare()


def test_only_the_commands_know_argparse():
    sources = (
        path for top in ("dflash2_mlx", "server", "tools") for path in (ROOT / top).rglob("*.py")
    )
    users = {path.parent.name for path in sources if "argparse" in path.read_text(encoding="utf-8")}
    assert users == {"cli"}
