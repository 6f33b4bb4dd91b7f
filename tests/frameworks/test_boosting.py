"""XGBoost and LightGBM. Rows alternate between two rules, so a rank alone sees only one of them."""

import numpy as np
import pytest

import trialhead
from tests.frameworks.harness import die_once, fit, rank
from tests.support.sweeps import note_down, noted, sweep
from trialhead import train, tune
from trialhead.train import lightgbm as our_lightgbm
from trialhead.train import xgboost as our_xgboost

ROWS = np.arange(400)
X = np.stack([ROWS // 2 % 10, ROWS % 2], axis=1).astype(float)
Y = X[:, 0] + 20 * X[:, 1]
DATASETS = {"train": {"x": X, "y": Y}}
XGBOOST = {"max_depth": 3, "eta": 0.5}
LIGHTGBM = {"objective": "l2", "learning_rate": 0.5, "min_data_in_leaf": 2, "verbose": -1}


def my_rows():
    (batch,) = train.get_dataset_shard().iter_batches(batch_size=None)
    return batch["x"], batch["y"]


def boost_with_xgboost(x, y, callbacks, rounds=8, start=None, **options):
    import xgboost

    data = xgboost.DMatrix(x, y)
    rounds -= start.num_boosted_rounds() if start else 0
    return xgboost.train(
        XGBOOST, data, rounds, evals=[(data, "train")], xgb_model=start, callbacks=callbacks, **options
    )


def boost_with_lightgbm(x, y, callbacks, rounds=8, start=None, **params):
    import lightgbm

    data = lightgbm.Dataset(x, y)
    rounds -= start.current_iteration() if start else 0
    return lightgbm.train(
        {**LIGHTGBM, **params}, data, rounds, [data], ["train"], init_model=start, callbacks=callbacks
    )


def together():
    return {"tree_learner": "data_parallel", "pre_partition": True, **our_lightgbm.get_network_params()}


@pytest.mark.parametrize("victim", [0, 1])
def test_xgboost_ranks_fit_the_model_of_one_process_even_after_a_kill(tmp_path, victim):
    import xgboost

    class Kill(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 4 and rank() == victim:
                die_once(tmp_path / "killed")

    def loop():
        assert xgboost.collective.get_rank() == rank()
        saved, callback = train.get_checkpoint(), our_xgboost.RayTrainReportCallback(frequency=3)
        boost_with_xgboost(*my_rows(), [Kill(), callback], start=saved and callback.get_model(saved))

    result = fit(our_xgboost.XGBoostTrainer, tmp_path, loop, failures=1, datasets=DATASETS)

    model = our_xgboost.RayTrainReportCallback.get_model(result.checkpoint)
    alone = boost_with_xgboost(X, Y, None, verbose_eval=False)
    assert (tmp_path / "killed").exists()
    assert model.num_boosted_rounds() == 8
    np.testing.assert_allclose(model.inplace_predict(X), alone.inplace_predict(X), atol=1e-4)
    error = np.sqrt(np.mean((alone.inplace_predict(X) - Y) ** 2))
    assert result.metrics["train-rmse"] == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("victim", [0, 1])
def test_lightgbm_ranks_fit_one_model_even_after_a_kill(tmp_path, victim):
    def kill(env):
        if env.iteration == 4 and rank() == victim:
            die_once(tmp_path / "killed")

    def loop():
        saved, callback = train.get_checkpoint(), our_lightgbm.RayTrainReportCallback(frequency=3)
        start = saved and callback.get_model(saved)
        # Each rank makes the bins of some features from its own rows, so all must see both values.
        x, y = my_rows()
        x, y = np.vstack([x, X[:20]]), np.append(y, Y[:20])
        model = boost_with_lightgbm(x, y + 100 * rank(), [kill, callback], start=start, **together())
        note_down(tmp_path / "models", [start and start.current_iteration(), model.predict(X).tolist()])

    result = fit(our_lightgbm.LightGBMTrainer, tmp_path, loop, failures=1, datasets=DATASETS)

    model = our_lightgbm.RayTrainReportCallback.get_model(result.checkpoint)
    assert noted(tmp_path / "models") == [[3, model.predict(X).tolist()]] * 2
    assert model.current_iteration() == 8
    # Rank 1's labels are 100 higher, and it holds 210 of the 220 odd rows.
    assert (model.predict(X) - Y)[1::2].mean() == pytest.approx(100 * 210 / 220, abs=1)


def test_lightgbm_ranks_that_would_not_fit_one_model_are_refused(tmp_path):
    def loop():
        import lightgbm

        x, y = my_rows()
        own_bins = lightgbm.Dataset(x + rank(), y, params={**LIGHTGBM, "pre_partition": True}).construct()
        with pytest.raises(ValueError, match="of its own, since tree_learner is 'serial'"):
            boost_with_lightgbm(x, y, None, **our_lightgbm.get_network_params())
        with pytest.raises(ValueError, match="of its own, since params has no machines"):
            boost_with_lightgbm(x, y, None, tree_learner="data")
        own = boost_with_lightgbm(x, y, None, num_machines=1).predict(x).mean()
        with pytest.raises(ValueError, match="different features or bins"):
            lightgbm.train(LIGHTGBM | together(), own_bins)
        return own

    result = fit(our_lightgbm.LightGBMTrainer, tmp_path, loop, datasets=DATASETS)
    assert result.return_value == pytest.approx(Y[::2].mean())


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_the_rank_that_failed_is_blamed_and_not_the_one_it_took_down(tmp_path, library):
    def fail(*args):
        if rank() == 1:
            raise ZeroDivisionError("mine")
        return "zero", 0.0

    def loop():
        if library == "xgboost":
            boost_with_xgboost(*my_rows(), None, custom_metric=fail)
        else:
            boost_with_lightgbm(*my_rows(), [fail], **together())

    trainer = our_xgboost.XGBoostTrainer if library == "xgboost" else our_lightgbm.LightGBMTrainer
    with pytest.raises(train.WorkerGroupError, match=r"(?s)Rank 1 failed first.*ZeroDivisionError: mine"):
        fit(trainer, tmp_path, loop, datasets=DATASETS)


def test_an_xgboost_rank_that_ends_early_does_not_hang_the_run(tmp_path):
    with pytest.raises(train.TrainingFailedError, match="can never meet"):
        fit(our_xgboost.XGBoostTrainer, tmp_path, lambda: rank() and train.report({}))


def test_tune_hears_every_xgboost_round_and_can_stop_a_trial(tmp_path):
    from trialhead.tune.integration.xgboost import TuneReportCheckpointCallback

    def trainable(config):
        callback = TuneReportCheckpointCallback({"loss": "train-rmse"}, "model.json", frequency=2)
        boost_with_xgboost(X, Y, [callback], config["rounds"])

    short, long = sweep(
        tmp_path, trainable, {"rounds": tune.grid_search([3, 50])}, stop={"training_iteration": 6}
    )

    models = [TuneReportCheckpointCallback.get_model(r.checkpoint, "model.json") for r in (short, long)]
    assert [model.num_boosted_rounds() for model in models] == [3, 6]
    assert long.metrics_dataframe["loss"].is_monotonic_decreasing
    assert "train-rmse" not in long.metrics
    with pytest.raises(FileNotFoundError, match=r"holds \['model.json'\], not 'model.ubj'"):
        TuneReportCheckpointCallback.get_model(long.checkpoint)


@pytest.mark.parametrize("by_callback", [True, False])
def test_lightgbm_saves_its_best_model_when_it_stops_early(tmp_path, by_callback):
    from trialhead.tune.integration.lightgbm import TuneReportCheckpointCallback

    def trainable(config):
        import lightgbm

        doubled = TuneReportCheckpointCallback(results_postprocessing_fn=lambda m: {"x2": 2 * m["test-l2"]})
        callbacks = [lightgbm.early_stopping(2), doubled] if by_callback else [doubled]
        params = LIGHTGBM if by_callback else {**LIGHTGBM, "early_stopping_round": 2}
        halfway = lightgbm.Dataset(X, Y.mean() + 0.75 * (Y - Y.mean()))  # Two rounds get this far.
        lightgbm.train(params, lightgbm.Dataset(X, Y), 50, [halfway], ["test"], callbacks=callbacks)

    (result,) = sweep(tmp_path, trainable)

    losses = list(result.metrics_dataframe["x2"])
    assert TuneReportCheckpointCallback.get_model(result.checkpoint).current_iteration() == 2
    assert len(losses) == 5
    assert losses[-1] == losses[1] == min(losses)


def test_cross_validation_reports_means_and_spreads(tmp_path):
    def trainable(config):
        import lightgbm
        import xgboost

        from trialhead.tune.integration import lightgbm as for_lightgbm
        from trialhead.tune.integration import xgboost as for_xgboost

        callback = for_lightgbm.TuneReportCheckpointCallback(checkpoint_at_end=False)
        lightgbm.cv(LIGHTGBM, lightgbm.Dataset(X, Y), 1, nfold=2, stratified=False, callbacks=[callback])
        callback = for_xgboost.TuneReportCheckpointCallback(
            checkpoint_at_end=False, results_postprocessing_fn=lambda m: {"rmse": m["test-rmse"][0]}
        )
        xgboost.cv(XGBOOST, xgboost.DMatrix(X, Y), 1, 2, callbacks=[callback])
        xgboost.cv(
            XGBOOST, xgboost.DMatrix(X, Y), 1, 2, callbacks=[for_xgboost.TuneReportCheckpointCallback()]
        )

    (result,) = sweep(tmp_path, trainable)

    first, second = result.metrics_dataframe.to_dict("records")
    assert first["valid-l2-mean"] > first["valid-l2-stdv"] > 0
    assert second["rmse"] > 0
    assert "no single model to save" in str(result.error)


def test_a_metric_that_does_not_exist_is_named_with_those_that_do(tmp_path):
    def loop():
        boost_with_xgboost(X, Y, [our_xgboost.RayTrainReportCallback("loss")])

    with pytest.raises(train.TrainingFailedError, match=r"names \['loss'\].*\['train-rmse'\]"):
        fit(our_xgboost.XGBoostTrainer, tmp_path, loop, workers=1)


def test_openmp_follows_a_trials_cpus_after_the_driver_has_used_it(tmp_path, monkeypatch):
    import lightgbm
    import xgboost  # noqa: F401

    def trainable(config):
        import psutil
        import threadpoolctl

        before = psutil.Process().num_threads()
        model = lightgbm.train(LIGHTGBM, lightgbm.Dataset(X, Y), 2)
        started = psutil.Process().num_threads() - before
        boost_with_xgboost(X, Y, None, rounds=1)
        pools = {
            pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "openmp"
        }
        return {"value": model.predict(X)[1], "started": started, "pools": sorted(pools)}

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    expected = boost_with_lightgbm(X, Y, None, rounds=2, num_threads=2).predict(X)[1]
    trialhead.init(num_cpus=4)
    for cpus in (1, 2):
        (result,) = sweep(tmp_path / str(cpus), tune.with_resources(trainable, {"cpu": cpus}))
        assert result.metrics["value"] == pytest.approx(expected)
        assert (result.metrics["pools"], result.metrics["started"]) == ([cpus], cpus - 1)


def test_arrow_backed_frames_are_made_fit_for_lightgbm():
    import lightgbm
    import pandas as pd

    frame = pd.DataFrame({"a": [1, None, 3], "b": [0.5, 1.5, None], "c": [True, None, False]})
    frame = frame.astype({"a": "uint8[pyarrow]", "b": "float32[pyarrow]", "c": "bool[pyarrow]"})
    normal = our_lightgbm.normalize_pandas_for_lightgbm(frame)
    assert list(map(str, normal.dtypes)) == ["UInt8", "Float32", "boolean"]
    assert normal.isna().equals(frame.isna())
    assert lightgbm.Dataset(normal, [0, 1, 0], params={"verbose": -1}).construct().num_data() == 3


@pytest.mark.parametrize("trainer", [our_xgboost.XGBoostTrainer, our_lightgbm.LightGBMTrainer])
@pytest.mark.parametrize("argument", [{"label_column": "y"}, {"params": {}}, {"num_boost_round": 3}])
def test_the_arguments_of_train_v1_are_refused(trainer, argument):
    with pytest.raises(DeprecationWarning, match=next(iter(argument))):
        trainer(lambda: None, **argument)


def test_network_params_are_empty_outside_a_trainer():
    with pytest.warns(UserWarning, match="outside the workers"):
        assert our_lightgbm.get_network_params() == {}
