"""`dflash2 models`"""

from argparse import Namespace

from ..loading.pairing import known_pairs


def run(_: Namespace) -> None:
    pairs = known_pairs()
    width = max(len(pair.target) for pair in pairs)
    print(f"{'MODEL':{width}}  DRAFTERS, IN THE ORDER TRIED")
    for pair in pairs:
        for index, drafter in enumerate(pair.drafters):
            print(f"{'' if index else pair.target:{width}}  {drafter}")
    print("\nAny conversion of these works as --model, such as mlx-community/Qwen3.8-27B-4bit.")
