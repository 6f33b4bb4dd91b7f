"""The page says what the best result rests on."""

from tests.support.scripted_run import ScriptedRun, failure_of
from trialhead._cli.app import run as command


def test_the_best_tile_gives_the_mean_and_names_a_failed_trial_that_scored_better(tmp_path, page):
    run = ScriptedRun(tmp_path / "run", "loss", repeat=2)
    for index, loss in enumerate((0.25, 0.75)):
        run.trial({"x": 1, "__trial_index__": index}, {"loss": loss})
    failed = run.start(run.submit({"x": 2, "__trial_index__": 0}))
    run.report(failed, {"loss": 0.125})
    run.fail(failed, failure_of(ValueError("diverged")))
    run.close()

    assert command(["report", str(tmp_path / "run"), "-o", str(tmp_path / "report.html")]) == 0
    page.goto((tmp_path / "report.html").as_uri())

    text = " ".join(page.locator(".tile", has_text="Best loss").inner_text().split())
    assert "0.5 mean of 2 repeats, best in trial abc_00000" in text
    assert "abc_00002 had 0.125, but failed" in text
