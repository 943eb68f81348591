"""A prefix's arrays on their way between MLX and the threads that read and write files."""

from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from ...target.caches import Growing
from .file import Tensors


@dataclass(frozen=True)
class Contents:
    """A part of what `Prefix.dump` gave, as NumPy's views of the same memory. NumPy has no
    bfloat16, so such an array is its bits."""

    # The dump, with {"rows" or "state": a tensor's name, "bfloat16": bool} for each array.
    outline: Any
    rows: Tensors  # [1, heads, tokens, width]; a longer prefix has the same first rows
    state: Tensors

    @classmethod
    def of(cls, dump: Any, length: int) -> Self:
        """The dump is of `length` tokens. Nothing is copied, but while this is held, a write to one
        of those arrays would copy it."""
        arrays: dict[str, dict[str, mx.array]] = {"rows": {}, "state": {}}

        def outlined(leaf: Any) -> Any:
            array = leaf.array if isinstance(leaf, Growing) else leaf
            if not isinstance(array, mx.array):
                return leaf
            # A drafter that joined a conversation late has fewer rows, which no other can share.
            part = "rows" if isinstance(leaf, Growing) and array.shape[2] == length else "state"
            name, is_bfloat16 = f"{part}.{len(arrays[part])}", array.dtype == mx.bfloat16
            arrays[part][name] = array.view(mx.uint16 if is_bfloat16 else array.dtype)
            return {part: name, "bfloat16": is_bfloat16}

        outline = tree_map(outlined, dump)
        mx.eval(arrays)
        return cls(outline, **tree_map(lambda array: np.array(array, copy=False), arrays))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.rows | self.state).values())


@dataclass(frozen=True)
class Loaded:
    outline: Any
    arrays: dict[str, mx.array]

    @classmethod
    def of(cls, contents: Contents) -> Self:
        """Moves the tensors to MLX one by one, and leaves `contents` empty. Any thread may."""
        arrays = {}
        for tensors in (contents.rows, contents.state):
            while tensors:
                name, tensor = tensors.popitem()
                arrays[name] = mx.array(tensor)
        return cls(contents.outline, arrays)

    def dump(self) -> Any:
        """What `Prefix.load` takes. It is lazy, so call it on the thread that runs the model."""

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, dict):
                return leaf
            array = self.arrays[leaf.get("rows") or leaf["state"]]
            return array.view(mx.bfloat16) if leaf["bfloat16"] else array

        return tree_map(filled, self.outline, is_leaf=lambda node: isinstance(node, dict))
