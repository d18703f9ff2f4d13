import json
import re
from dataclasses import replace

import pytest

from hvd_dgc import cli
from hvd_dgc.bench.report import Report, Timing
from tests.end_to_end.launch import horovodrun

BENCH = "-c", "import sys, hvd_dgc.cli; sys.exit(hvd_dgc.cli.main())", "bench"
TIMINGS = [Timing(0, 110, 10**8, "allreduce"), Timing(0.999, 20, 10**5, "allgather")]
REPORT = Report("model", 2, "cpu", 1.0, 8.0, 100, TIMINGS, None)


def test_table_and_plot(tmp_path):
    output = horovodrun(2, *BENCH, "--compute-ms", 10_000, "--plot", tmp_path / "plot.svg")
    assert re.search(r"dense .* 102,228,128 +allreduce", output)
    assert re.search(r"DGC at 0.999 .* 147,832 +allgather", output)
    assert output.count("will not pay") == 1
    assert "DGC at 0.999" in (tmp_path / "plot.svg").read_text()


def test_json_for_own_shapes_in_tensorflow(tmp_path):
    (shapes := tmp_path / "shapes.json").write_text("[[300, 200], [7], []]", "utf-8-sig")
    options = "--framework", "tensorflow", "--sparsity", 0.9, "--dtype", "bfloat16", "--json"
    report = json.loads(re.search("{.*}", horovodrun(2, *BENCH, "--shapes", shapes, *options))[0])
    dense, sparse = report["timings"]
    assert (report["ranks"], dense["bytes"], sparse["sparsity"]) == (2, 2 * 60_008, 0.9)
    assert 18_000 < sparse["bytes"] < 19_000


def test_the_verdict_counts_what_the_backward_pass_hides():
    assert "less than 115 ms" in REPORT.verdict
    assert [replace(REPORT, compute_ms=ms).pays for ms in (114, 116)] == [True, False]
    assert "2.4 times as fast" in replace(REPORT, compute_ms=30).verdict


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sparsity", "1"], "--sparsity must be"),
        (["--plot", "plot.txt"], "ends in .png"),
        (["--shapes", "missing.json"], "No such file"),
        (["--shapes", __file__], "is not a JSON list"),
    ],
)
def test_mistakes_are_named_before_anything_is_timed(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["bench", *arguments])
