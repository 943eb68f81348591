"""From Metal text to C++. Most of it is C++ already, given `metal.h`."""

import re
from dataclasses import dataclass

from .trace import Launch

_PARAMETER = re.compile(r"^ +(.+) (\w+) \[\[(\w+)(?:\(\d+\))?\]\](?:,|\) \{)$", re.MULTILINE)
_INSTANTIATION = re.compile(r"^template \[\[host_name.* decltype\((.+)\) .*$", re.MULTILINE)
_SHARED_ARRAY = re.compile(r"\bthreadgroup (\w+) (\w+)\[([^\]]+)\];")


@dataclass(frozen=True)
class Program:
    text: str  # defines `kernel_entry`, which is one thread's work
    buffers: list[str]  # the kernel's pointer parameters, in order


def translate(launch: Launch) -> Program:
    buffers, arguments = [], []
    for kind, name, attribute in _PARAMETER.findall(launch.source):
        if attribute == "buffer":
            arguments.append(f"({kind})runtime::buffer({len(buffers)})")
            buffers.append(name)
        else:
            arguments.append(f"runtime::attributes().{attribute}")

    instantiation = _INSTANTIATION.search(launch.source)
    function = instantiation[1] if instantiation else launch.name
    source = _SHARED_ARRAY.sub(r"SHARED_ARRAY(\1, \2, \3);", _INSTANTIATION.sub("", launch.source))
    entry = f"void kernel_entry() {{ {function}({', '.join(arguments)}); }}"
    return Program(f'#include "metal.h"\n#line 1 "{launch.name}"\n{source}\n{entry}\n', buffers)
