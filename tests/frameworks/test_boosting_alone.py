"""XGBoost and LightGBM give under trialhead what they give alone, in one process, on the same rows."""

import importlib

import numpy as np
import pytest

from tests.frameworks.harness import fit, rank
from tests.support.sweeps import sweep
from trialhead import train, tune
from trialhead.train import lightgbm as our_lightgbm
from trialhead.train import xgboost as our_xgboost

# Few values, so that each rank sees them all and makes the bins that one process would.
X = np.random.default_rng(0).integers(4, size=(600, 4)).astype(float)
Y = X[:, 0] + np.random.default_rng(1).normal(size=600)
FIT, HELD = slice(400), slice(400, None)
WEIGHTS = 1 + np.arange(200) % 2 * 3.0


def error_of(predicted):
    return np.sqrt(np.average((predicted - Y[HELD]) ** 2, weights=WEIGHTS))


def mine(rows):
    return slice((rows.start or 0) + rank(), rows.stop, 2)


def with_xgboost(case, ours=(), rows=lambda part: part):
    import xgboost

    stop = xgboost.callback.EarlyStopping(rounds=3, save_best=case.get("save_best", False))
    params = {"eta": 0.6, "nthread": 1, "base_score": 1, **case.get("params", {})}
    data = xgboost.DMatrix(X[rows(FIT)], Y[rows(FIT)])
    held = xgboost.DMatrix(X[rows(HELD)], Y[rows(HELD)], weight=WEIGHTS[rows(slice(200))])
    start = xgboost.train(params | {"eta": 0.1}, data, 2) if case.get("resumed") else None
    callbacks, log = [*ours, stop] if case.get("ours_first") else [stop, *ours], {}
    options = {"evals": [(held, "held")], "evals_result": log, "verbose_eval": False}
    model = xgboost.train(params, data, 30, xgb_model=start, callbacks=callbacks, **options)
    return model, log["held"]["rmse"]


def with_lightgbm(case, ours=(), rows=lambda part: part, **params):
    import lightgbm

    params |= {"metric": ["rmse", "l1"], "learning_rate": 0.6, "min_data_in_leaf": 1, "verbose": -1}
    params |= {"num_leaves": 8, "num_threads": 1, "boost_from_average": False}
    data = lightgbm.Dataset(X[rows(FIT)], Y[rows(FIT)], free_raw_data=False)
    held = lightgbm.Dataset(X[rows(HELD)], Y[rows(HELD)], weight=WEIGHTS[rows(slice(200))])
    start = lightgbm.train(params, data, 1) if case.get("resumed") else None
    log = {}
    callbacks = [lightgbm.early_stopping(3, verbose=False), lightgbm.record_evaluation(log), *ours]
    rounds = case.get("rounds", 30)
    model = lightgbm.train(params, data, rounds, [held], ["held"], init_model=start, callbacks=callbacks)
    return model, log["held"]["rmse"]


def check_xgboost(result, case):
    import xgboost

    alone, errors = with_xgboost(case)
    assert list(result.metrics_dataframe["held-rmse"])[: len(errors)] == pytest.approx(errors, rel=1e-5), case
    for checkpoint, metrics in result.best_checkpoints:
        model, estimator = our_xgboost.RayTrainReportCallback.get_model(checkpoint), xgboost.XGBRegressor()
        estimator.load_model(f"{checkpoint.path}/model.ubj")
        for predicted in (model.predict(xgboost.DMatrix(X[HELD])), estimator.predict(X[HELD])):
            assert error_of(predicted) == pytest.approx(metrics["held-rmse"], rel=1e-5), case
    if "params" not in case:
        model = our_xgboost.RayTrainReportCallback.get_model(result.checkpoint)
        assert model.num_boosted_rounds() == model.best_iteration + 1 == alone.best_iteration + 1, case
        assert result.metrics["held-rmse"] == pytest.approx(alone.best_score, rel=1e-5), case
        assert alone.best_score < errors[-1]


def check_lightgbm(result, case):
    alone, errors = with_lightgbm(case)
    assert list(result.metrics_dataframe["held-rmse"])[: len(errors)] == pytest.approx(errors, rel=1e-5), case
    for checkpoint, metrics in result.best_checkpoints:
        predicted = our_lightgbm.RayTrainReportCallback.get_model(checkpoint).predict(X[HELD])
        assert error_of(predicted) == pytest.approx(metrics["held-rmse"], rel=1e-5), case
    model = our_lightgbm.RayTrainReportCallback.get_model(result.checkpoint)
    np.testing.assert_allclose(model.predict(X), alone.predict(X), atol=1e-5)
    assert result.metrics["held-l1"] == pytest.approx(alone.best_score["held"]["l1"], rel=1e-5), case


def test_a_trials_checkpoints_have_their_own_scores_and_the_last_is_the_librarys_best(tmp_path):
    from trialhead.tune.integration import lightgbm as for_lightgbm
    from trialhead.tune.integration import xgboost as for_xgboost

    def trainable(config):
        library, case = config["case"]
        run, ours = (with_xgboost, for_xgboost) if library == "xgboost" else (with_lightgbm, for_lightgbm)
        run(case, [ours.TuneReportCheckpointCallback(frequency=case.get("frequency", 0))])

    of_xgboost = [
        {},
        {"save_best": True, "frequency": 1},
        {"save_best": True, "ours_first": True, "frequency": 2},
        {"save_best": True, "resumed": True},
        {"save_best": True, "params": {"booster": "dart", "rate_drop": 0.3, "one_drop": 1}},
        {"params": {"booster": "gblinear"}},
    ]
    of_lightgbm = [{"frequency": 2}, {"resumed": True}, {"rounds": 6}]
    cases = [("xgboost", case) for case in of_xgboost] + [("lightgbm", case) for case in of_lightgbm]

    results = sweep(tmp_path, trainable, {"case": tune.grid_search(cases)})

    for result, (library, case) in zip(results, cases, strict=True):
        assert result.error is None
        (check_xgboost if library == "xgboost" else check_lightgbm)(result, case)


def test_two_xgboost_ranks_score_and_stop_as_one_process(tmp_path):
    def loop():
        with_xgboost({"save_best": True}, [our_xgboost.RayTrainReportCallback(frequency=2)], mine)

    check_xgboost(fit(our_xgboost.XGBoostTrainer, tmp_path, loop), {"save_best": True})


def test_two_lightgbm_ranks_score_and_stop_as_one_process(tmp_path):
    def loop():
        together = {"tree_learner": "data", "pre_partition": True, **our_lightgbm.get_network_params()}
        with_lightgbm({}, [our_lightgbm.RayTrainReportCallback(frequency=2)], mine, **together)

    check_lightgbm(fit(our_lightgbm.LightGBMTrainer, tmp_path, loop), {})


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_trial_that_a_scheduler_ends_has_the_model_of_its_last_score(tmp_path, library):
    import xgboost

    callback = importlib.import_module(f"trialhead.tune.integration.{library}").TuneReportCheckpointCallback

    def trainable(config):
        if library == "xgboost":
            with_xgboost({"params": config}, [callback()])
        else:
            with_lightgbm({}, [callback()], lambda_l2=100 / config["eta"])

    asha = tune.schedulers.ASHAScheduler(max_t=4, reduction_factor=2)
    results = tune.Tuner(
        trainable,
        param_space={"eta": tune.grid_search([0.4, 0.1, 0.5])},
        tune_config=tune.TuneConfig(metric="held-rmse", mode="min", scheduler=asha, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=tmp_path),
    ).fit()

    assert [result.metrics["training_iteration"] for result in results] == [4, 1, 4]
    for result in results:
        ((checkpoint, metrics),) = result.best_checkpoints
        rows = xgboost.DMatrix(X[HELD]) if library == "xgboost" else X[HELD]
        error = error_of(callback.get_model(checkpoint).predict(rows))
        assert metrics["held-rmse"] == result.metrics["held-rmse"] == pytest.approx(error, rel=1e-5)


def test_scores_that_are_no_mean_of_rows_are_those_of_lightgbm_alone_on_all_rows(tmp_path):
    def scores(objective, metrics, classes, ours=(), rows=lambda part: part, **params):
        import lightgbm

        def worst(predicted, data):
            return [
                ("worst", np.ptp(predicted), False),
                ("l1", np.median(data.get_label()) + data.num_data(), True),
            ]

        labels = np.clip(Y.round(), 0, classes - 1)
        params |= {"objective": objective, "metric": metrics, "num_class": 3 if classes == 3 else 1}
        params |= {"num_leaves": 4, "num_threads": 1, "boost_from_average": False, "verbose": -1}
        data = lightgbm.Dataset(X[rows(FIT)], labels[rows(FIT)])
        held = lightgbm.Dataset(X[rows(HELD)], labels[rows(HELD)], weight=WEIGHTS[rows(slice(200))])
        whole, log = lightgbm.Dataset(X[HELD], labels[HELD]), {}
        callbacks = [lightgbm.record_evaluation(log), *ours]
        lightgbm.train(params, data, 3, [data, held, whole], feval=worst, callbacks=callbacks)
        return {f"{name}-{key}": list(map(float, it)) for name in log for key, it in log[name].items()}

    cases = [
        ("binary", ["auc", "average_precision", "binary_logloss"], 2),
        ("cross_entropy_lambda", ["cross_entropy_lambda"], 2),
        ("l2", ["r2", "rmse"], 4),
        ("multiclass", ["auc_mu", "multi_error"], 3),
    ]

    def loop(config):
        together = {"tree_learner": "data", "pre_partition": True, **our_lightgbm.get_network_params()}
        return scores(*config["case"], [our_lightgbm.RayTrainReportCallback()], mine, **together)

    for number, case in enumerate(cases):
        result = fit(
            our_lightgbm.LightGBMTrainer, tmp_path / str(number), loop, train_loop_config={"case": case}
        )
        for key, alone in scores(*case).items():
            assert result.return_value[key] == pytest.approx(alone, rel=1e-5), key
            assert result.metrics[key] == pytest.approx(alone[-1], rel=1e-5), key


def test_a_metric_that_reads_one_ranks_array_raises_rather_than_becoming_a_mean(tmp_path):
    def loop():
        import lightgbm

        def largest_error(predicted, data):
            return "largest", np.abs(predicted - Y[mine(FIT)]).max(), False

        params = {"tree_learner": "data", "pre_partition": True, "num_threads": 1, "verbose": -1}
        data = lightgbm.Dataset(X[mine(FIT)], Y[mine(FIT)])
        callbacks = [our_lightgbm.RayTrainReportCallback()]
        params |= our_lightgbm.get_network_params()
        lightgbm.train(params, data, 1, [data], feval=largest_error, callbacks=callbacks)

    with pytest.raises(train.TrainingFailedError, match="no array of one worker's own"):
        fit(our_lightgbm.LightGBMTrainer, tmp_path, loop)
