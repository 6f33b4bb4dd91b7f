import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted_run import ScriptedRun, failure_of
from tests.views.reading import scalars, tensorboard_events, written
from trialhead._exporters import Exporter
from trialhead._exporters.tfrecord import record


@given(st.binary(max_size=600))
def test_a_record_is_framed_as_tensorboard_frames_it(payload):
    from tensorboard.summary.writer.record_writer import RecordWriter

    theirs = io.BytesIO()
    RecordWriter(theirs).write(payload)
    assert record(payload) == theirs.getvalue()


@pytest.fixture
def run(tmp_path):
    run = ScriptedRun(tmp_path, journal=False)
    run.observers.append(Exporter(run.view, ["tensorboard"], None))
    return run


def test_tensorboard_reads_scalars_histograms_and_hyperparameters(run):
    import numpy
    from tensorboard.plugins.hparams import metadata

    long_name = "é" * 200
    metrics = {"loss": 0.5, "eval": {"acc": 3}, "big": 1e300, "nan": math.nan, "text": "a", long_name: 1}
    config = {"lr": 0.1, "net": {"deep": True, "act": "relu"}, "sizes": [1, 2]}
    job = run.trial(config, metrics, {"loss": 0.25, "weights": numpy.array([[1.0, 2.0], [3.0, math.nan]])})
    run.observers[0].close()

    events = tensorboard_events(run.view.path_of(job))
    assert scalars(events, "loss") == [(1, 0.5), (2, 0.25)]
    assert scalars(events, "eval/acc") == [(1, 3)] and scalars(events, long_name) == [(1, 1)]
    assert scalars(events, "big") == [(1, math.inf)]
    assert not {"ray/tune/nan", "ray/tune/text", "ray/tune/config/lr"} & set(events.Tags()["scalars"])
    histogram = events.Histograms("ray/tune/weights")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.sum, sum(histogram.bucket)) == (1, 3, 6, 3)
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["net/deep"].bool_value) == (0.1, True)
    assert (hparams["net/act"].string_value, hparams["sizes"].string_value) == ("relu", "[1, 2]")


def test_redone_steps_replace_their_points(run):
    job = run.start(run.submit())
    for loss in (9, 8, 7):
        run.report(job, {"loss": loss}, checkpoint=loss == 9)
    written(run.observers[0])
    run.fail(job, failure_of(OSError()), retry=True)
    run.report(run.start(job), {"loss": 2})
    written(run.observers[0])
    run.stop(job)
    run.observers[0].close()
    assert scalars(tensorboard_events(run.view.path_of(job)), "loss") == [(1, 9), (2, 2)]


def test_the_hparams_tab_lists_every_trial_with_all_keys_and_metrics(run, tmp_path):
    from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    run.trial({"lr": 0.5}, {"loss": 2})
    run.trial({"lr": 0.25, "momentum": 0.75}, {"loss": 1})
    run.observers[0].close()

    runs = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    backend = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(runs, str(tmp_path))))
    request = api_pb2.ListSessionGroupsRequest(slice_size=10, allowed_statuses=api_pb2.Status.values())
    table = [
        (
            {name: value.number_value for name, value in group.hparams.items()},
            {metric.name.tag: metric.value for metric in group.metric_values}["ray/tune/loss"],
        )
        for group in list_session_groups.Handler(RequestContext(), backend, "", request).run().session_groups
    ]
    assert table == [({"lr": 0.5}, 2), ({"lr": 0.25, "momentum": 0.75}, 1)]
