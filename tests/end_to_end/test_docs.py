import re

import pytest

from tests.end_to_end.launch import ROOT, horovodrun, torchrun

EXAMPLES = {
    page.stem: "\n".join(blocks)
    for page in sorted((ROOT / "docs").glob("*.md"))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_example_runs_on_two_ranks(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(
        f"import os\nos.chdir({str(tmp_path)!r})\n{EXAMPLES[page]}\nprint('finished')"
    )
    launch = torchrun if page == "ddp" else horovodrun
    assert launch(2, script).count("finished") == 2
