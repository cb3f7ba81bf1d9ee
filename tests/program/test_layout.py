"""The library's folders include one another only downwards."""

import re
from pathlib import Path

LIB = Path(__file__).parents[2] / "lib"
# From the bottom up. Neither of the last two may include the other.
LAYERS = ["util", "storage", "memory", "attach", "db", "discovery", "replication", "proxy"]
LAYERS += ["rpc", "api"]
TOPS = ["ext", "testing"]


def may_include(folder, other):
    below = LAYERS if folder in TOPS else LAYERS[: LAYERS.index(folder)]
    return other == folder or other in below


def test_no_include_points_up_the_layout():
    includes = [
        (path.relative_to(LIB), other)
        for path in LIB.glob("*/**/*")
        if path.suffix in (".h", ".cc")
        for other in re.findall(r'^#include "lib/(\w+)/', path.read_text(), re.MULTILINE)
    ]
    assert len(includes) > 100
    assert [(str(p), other) for p, other in includes if not may_include(p.parts[0], other)] == []
