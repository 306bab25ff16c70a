from dataclasses import replace

from sapwood.report import page
from sapwood.report.confusion import MOST_CLASSES, matrices
from sapwood.report.history import History
from sapwood.training.evals import Evals
from tests.support.folders import Page, make_run, ramp


def classifier(folder, before, after):
    make_run(folder, ramp(), rows={step: {"class_accuracy": [0, 1]} for step in (0, 20)})
    evals = Evals(folder / "evals")
    for step, confusion in ((0, before), (20, after)):
        evals.write(replace(evals.read(step), confusion=confusion))
    return History.read(folder)


def test_the_start_stands_beside_the_end_with_each_classs_recall_and_precision(tmp_path):
    before, after = {"<b>": {"": 4}, "no": {"": 6}}, {"<b>": {"<b>": 3, "": 1}, "no": {"<b>": 2, "no": 4}}
    run = classifier(tmp_path / "run", before, after)
    text = Page(page.report([run.folder], None)).text.partition("Confusion matrix")[2]
    header = "<b>nootherRecallPrecision"
    rows = [header, "<b>··40%–", "no··60%–", header, "<b>3·175%60%", "no24·67%100%"]
    assert [line for line in text.splitlines() if line.startswith(("<b>", "no"))][:6] == rows


def test_of_many_classes_those_with_the_most_mistakes_are_shown_and_no_row_is_lost(tmp_path):
    counts = {f"c{index:02}": {f"c{index:02}": 5} for index in range(50)}
    counts["c40"] |= {"c45": 3, "c49": 2}
    for matrix in matrices(classifier(tmp_path / "run", counts, counts)):
        rows = {row.name: row for row in matrix.rows}
        assert (len(rows), matrix.left_out) == (MOST_CLASSES, 50 - MOST_CLASSES) and {"c45", "c49"} < rows.keys()
        assert (sum(rows["c40"].cells), rows["c40"].recall, rows["c45"].precision) == (10, 0.5, 5 / 8)
