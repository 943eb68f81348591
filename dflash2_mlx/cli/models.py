"""`dflash2 models`"""

from argparse import Namespace
from importlib.metadata import version

from ..loading.known_pairs import known_pairs
from ..loading.target_files import is_supported


def run(_: Namespace) -> None:
    pairs = known_pairs()
    names = [pair.target + ("" if is_supported(pair.model_type) else " *") for pair in pairs]
    width = max(map(len, names))
    print(f"{'MODEL':{width}}  KIND        GB  DRAFTERS, BEST FIRST")
    for name, pair in zip(names, pairs, strict=True):
        for index, (drafter, kind, gigabytes) in enumerate(pair.drafters):
            size = f"{gigabytes:.2f}" if gigabytes else "?"
            print(f"{'' if index else name:{width}}  {kind:8}  {size:>4}  {drafter}")
    print()
    print("GB is the memory that its weights take on a Mac; ? means that it is not known.")
    if any(name.endswith("*") for name in names):
        print(f"* The installed mlx-lm, {version('mlx-lm')}, cannot load this model.")
    print("Any conversion of these works as --model, such as mlx-community/Qwen3.8-27B-4bit.")
