"""`dflash2 unload`"""

from argparse import Namespace

from .running import ask


def run(args: Namespace) -> None:
    if names := ask(args, "/unload", {"model": args.name})["unloaded"]:
        print(f"Unloaded {', '.join(names)}.")
    else:
        print("No model was loaded." if args.name is None else f"{args.name} was not loaded.")
