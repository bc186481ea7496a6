"""The package is laid out as docs/architecture.md says, and the benchmark covers what it exports."""

import re
from pathlib import Path

import ksd_jax as kj

ROOT = Path(__file__).parents[1]


def test_each_module_is_in_the_table_and_imports_only_those_after_it():
    table = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[0]
    order = [name for row in re.findall(r"^\|(.*?)\|", table, re.M) for name in re.findall(r"`(\w+)/?`", row)]
    sources = {
        path: path.relative_to(ROOT / "ksd_jax").with_suffix("").parts[0] for path in ROOT.glob("ksd_jax/**/*.py")
    }
    assert set(sources.values()) == {*order, "__init__"}
    for path, module in sources.items():
        imports = re.findall(r"^ *from ksd_jax(?:\.(\w+)| import (.*))", path.read_text(), re.M)
        used = {name for single, several in imports for name in (single or several).split(", ")}
        assert module == "__init__" or used <= set(order[order.index(module) :]), path


def test_the_benchmark_names_every_public_function():
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in ROOT.glob("benchmarks/races/*.py"))))
    exports = [(name, getattr(m, name)) for m in (kj, kj.systems, kj.fluctuation, kj.interop) for name in m.__all__]
    assert {name for name, value in exports if callable(value) and not isinstance(value, type)} - words == set()
