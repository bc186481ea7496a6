import runpy
from pathlib import Path


def test_the_api_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_api.py"))
    assert script["PAGE"].read_text() == script["render"](), "Run python docs/make_api.py"
