"""Every attempt of one `fit()` runs the project's code as it was when `fit()` began."""

import json
import os
import textwrap

import pytest

from tests.support.sweeps import ROOT, run_script
from trialhead._project import snapshot
from trialhead._project.snapshot import Imports, Snapshot

PRELUDE = """
from trialhead import train

def write(name, text):
    Path(HERE, name).parent.mkdir(parents=True, exist_ok=True)
    Path(HERE, name).write_text(text)

def seen(results):
    assert not results.errors, results.errors
    return [it.metrics["seen"] for it in results]

HERE = os.getcwd()
ONE_BY_ONE = dict(num_samples=2, max_concurrent_trials=1, verbose=0)
"""


def run(folder, files, source, env=None):
    write(folder, files)
    output = run_script(folder, PRELUDE + textwrap.dedent(source), env=env)
    return json.loads(output.splitlines()[-1])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_edits_and_deletions_reach_no_trial_and_no_retry_but_the_next_fit(tmp_path, method):
    names = ["plain", "half_saved", "deleted", "package.inner", "space.deep.inner", "gone.inner", "in_src"]
    files = {name.replace(".", "/") + ".py": "X = 1\n" for name in names}
    files |= {"package/__init__.py": "", "src/in_src.py": files.pop("in_src.py"), "by-path/it.py": "X = 1\n"}
    source = f"""
        import importlib.util, shutil
        sys.path.append(HERE + "/src")

        def trainable(config):
            if not os.path.exists(HERE + "/edited"):
                for name in ("plain.py", "package/inner.py", "space/deep/inner.py", "src/in_src.py"):
                    write(name, "X = 2\\n")
                write("by-path/it.py", "X = 2\\n")
                write("edited", "")
                write("half_saved.py", "def (")
                os.remove(HERE + "/deleted.py")
                shutil.rmtree(HERE + "/gone")
                raise ValueError("Try again.")
            spec = importlib.util.spec_from_file_location("it", HERE + "/by-path/it.py")
            spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
            return {{"seen": [by_path.X, *(importlib.import_module(it).X for it in config["names"])]}}

        retry = tune.FailureConfig(max_failures=1)
        first = sweep("runs", trainable, {{"names": {names}}}, failure_config=retry, **ONE_BY_ONE)
        second = sweep("runs", trainable, {{"names": ["plain", "package.inner"]}}, name="next", verbose=0)
        print(json.dumps([seen(first), seen(second), first[0].code_version != second[0].code_version]))
    """
    first, second, differs = run(tmp_path, files, source, {"TRIALHEAD_START_METHOD": method})
    assert (first, second, differs) == ([[1] * 8] * 2, [[2, 2, 2]], True)


def test_code_that_a_trial_puts_on_the_path_or_runs_by_its_path_is_frozen(tmp_path):
    write(tmp_path, {"pyproject.toml": "", "src/model.py": "X = 1\n", "configs/small.py": "X = 1\n"})
    (tmp_path / "scripts").mkdir()
    source = """
        import runpy

        def trainable(config):
            write("../src/model.py", "X = 2\\n")
            write("../configs/small.py", "X = 2\\n")
            sys.path.insert(0, HERE + "/../src")
            import model
            return {"seen": [model.X, runpy.run_path(HERE + "/../configs/small.py")["X"]]}

        results = sweep("runs", trainable, **ONE_BY_ONE)
        print(json.dumps([seen(results), "src/model.py" in results[0].provenance.files]))
    """
    assert run(tmp_path / "scripts", {}, source) == [[[1, 1]] * 2, True]


def test_a_module_keeps_its_place_and_shows_its_frozen_text_which_the_run_does_not_store(tmp_path):
    model = "def fail():\n    raise ValueError  # As it was.\n\nUNIQUE = 'only in the source'\n"
    source = """
        def trainable(config):
            import inspect, pkgutil, traceback
            write("nets/model.py", "\\n\\n# Edited.\\n")
            write("nets/generated.py", "X = 5")
            os.remove(HERE + "/nets/other.py")
            import nets
            from nets import generated, model
            try:
                model.fail()
            except ValueError:
                line = traceback.extract_tb(sys.exc_info()[2])[-1].line
            beside = Path(model.__file__).with_name("words.txt").read_text()
            listed = [it.name for it in pkgutil.iter_modules(nets.__path__)]
            return {"seen": [line, inspect.getsource(model.fail), beside, generated.X, listed]}

        print(json.dumps(seen(sweep("runs", trainable, verbose=0))))
    """
    files = {"nets/model.py": model, "nets/words.txt": "beside", "nets/__init__.py": "", "nets/other.py": ""}
    ((line, text, *rest),) = run(tmp_path, files, source)
    assert (line, text) == ("raise ValueError  # As it was.", model.partition("\n\n")[0] + "\n")
    assert rest == ["beside", 5, ["generated", "model", "other"]]
    stored = [it for it in (tmp_path / "runs").rglob("*") if it.is_file()]
    assert stored
    assert not [it for it in stored if b"only in the source" in it.read_bytes()]


def test_a_trials_subprocesses_import_the_frozen_code_and_keep_their_sitecustomize(tmp_path):
    source = """
        def trainable(config):
            import multiprocessing
            write("model.py", "def value():\\n    return 2\\n")
            import model
            values = []
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    values.append(pool.apply(model.value))
            code = "import model, sitecustomize; print(model.value(), sitecustomize.OWN)"
            printed = subprocess.check_output([sys.executable, "-c", code], cwd=HERE, text=True)
            return {"seen": [*values, printed]}

        print(json.dumps(seen(sweep("runs", trainable, verbose=0))))
    """
    files = {"model.py": "def value():\n    return 1\n", "site/sitecustomize.py": "OWN = 'theirs'"}
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'site'}"}
    assert run(tmp_path, files, source, env) == [[1, 1, 1, "1 theirs\n"]]


def test_a_gang_its_validation_and_a_trainer_inside_a_trial_run_the_frozen_code(tmp_path):
    source = """
        from trialhead.train.data_parallel_trainer import DataParallelTrainer

        def validate(checkpoint):
            import model
            return {"validated": model.X}

        def loop():
            write("model.py", "X = 2")
            import model
            report_saved({"seen": model.X}, train.report, validation=True)

        def fit(name):
            config = train.RunConfig(name=name, storage_path=HERE + "/runs")
            validation = train.ValidationConfig(validate)
            result = DataParallelTrainer(loop, run_config=config, validation_config=validation).fit()
            return [result.metrics["seen"], result.metrics["validated"], result.provenance.command[-1]]

        def trainable(config):
            write("model.py", "X = 3")
            return {"seen": fit("inner")}

        trialhead.init(num_cpus=4)
        alone = fit("alone")
        write("model.py", "X = 1")
        print(json.dumps([alone, *seen(sweep("runs", trainable, verbose=0))]))
    """
    assert run(tmp_path, {"model.py": "X = 1"}, source) == [[1, 1, str(tmp_path / "script.py")]] * 2


def test_a_project_module_with_a_librarys_name_is_not_kept_warm_for_the_next_fit(tmp_path):
    source = """
        import datasets

        def trainable(config):
            return {"seen": datasets.X}

        first = sweep("runs", trainable, verbose=0)
        write("datasets.py", "X = 2")
        print(json.dumps(seen(first) + seen(sweep("runs", trainable, name="next", verbose=0))))
    """
    assert run(tmp_path, {"datasets.py": "X = 1"}, source) == [1, 2]


def test_an_editable_install_with_a_finder_of_its_own_is_frozen_and_an_installed_package_is_not(tmp_path):
    finder = f"""
        import importlib.util, os, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                file = {str(tmp_path / "checkout/lib/__init__.py")!r}
                if name == "mapped" and os.path.exists(file):
                    return importlib.util.spec_from_file_location(name, file)
        sys.meta_path.append(Finder)
    """
    site = tmp_path / "env/site-packages"
    write(site, {"sitecustomize.py": textwrap.dedent(finder), "installed.py": "X = 1"})
    write(tmp_path / "checkout/lib", {"__init__.py": "from .inner import X", "inner.py": "X = 1"})
    source = f"""
        def trainable(config):
            import shutil
            shutil.rmtree({str(tmp_path / "checkout")!r})
            write({str(site / "installed.py")!r}, "X = 22")
            import mapped, installed
            return {{"seen": [mapped.X, installed.X]}}

        print(json.dumps(seen(sweep("runs", trainable, verbose=0))))
    """
    (tmp_path / "work").mkdir()
    assert run(tmp_path / "work", {}, source, {"PYTHONPATH": f"{ROOT}{os.pathsep}{site}"}) == [[1, 22]]


def test_past_the_limit_named_modules_are_still_frozen_and_a_computed_name_gets_a_warning(tmp_path):
    source = """
        import importlib
        from trialhead._project import snapshot
        snapshot.MAX_FOLDERS = 1

        def named(config):
            write("far/away/model.py", "X = 2")
            from far.away import model
            return {"seen": model.X}

        def computed(config):
            return {"seen": importlib.import_module("far.away." + "model").X}

        runs = [sweep("runs", it, name=it.__name__, verbose=0) for it in (named, computed)]
        told = [[it.summary for it in run.why() if it.code == "code-not-frozen"] for run in runs]
        print(json.dumps([seen(runs[0]), *told]))
    """
    values, of_named, (of_computed,) = run(tmp_path, {"far/away/model.py": "X = 1"}, source)
    assert (values, of_named) == ([1], [])
    assert "limit of 1 folders" in of_computed
    assert str(tmp_path) in of_computed


def test_the_search_leaves_out_environments_runs_and_data_and_survives_a_loop_of_links(tmp_path):
    skipped = ["env/pyvenv.cfg", "env/a.py", "run/_trialhead/a", "run/a.py", ".hidden/a.py", "data/sub/a.py"]
    write(tmp_path, dict.fromkeys([*skipped, "a/b/c.py", *(f"data/{n}.jpg" for n in range(300))], ""))
    (tmp_path / "a/b/loop").symlink_to(tmp_path)
    (tmp_path / "broken.py").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.py")
    taken = Snapshot.take([str(tmp_path)])
    assert (str(tmp_path / "a/b/c.py"), None) == (
        *(it for it in taken.files() if str(tmp_path) in it),
        taken.limit,
    )


def test_the_search_stops_at_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_BYTES", 25)
    write(tmp_path, {f"m{n}.py": "x" * 10 for n in range(9)})
    taken = Snapshot.take([str(tmp_path)])
    assert len(list(taken.files())) == 2
    assert "MiB" in taken.limit


@pytest.mark.parametrize(
    ("text", "reached"),
    [
        ("import os, a as b", "a"),
        ("def f():\n    if x: import p.one\n", "p/__init__ p/one"),
        ("from p import (\n  one,  # two\n  missing as two,\n)", "p/__init__ p/one"),
        ("from p \\\n  import two", "p/__init__ p/two p/one b"),
        ("from p import *", "p/__init__ p/one p/two b"),
        ("from space.inner import f; import a", "space/inner a"),
        ("x = importlib.import_module('p.one').X", "p/__init__ p/one"),
        ("# import a\nimportant = b\nfrom . import a", ""),
    ],
)
def test_every_form_of_import_is_followed(tmp_path, text, reached):
    files = dict.fromkeys(["a.py", "b.py", "p/__init__.py", "p/one.py", "space/inner.py"], "")
    write(tmp_path, files | {"p/two.py": "from .one import x\nimport b"})
    imports = Imports(Snapshot.take([str(tmp_path)]))
    imports.add_text(text.encode(), "")
    assert imports.files == {f"{tmp_path}/{name}.py" for name in reached.split()}
