"""The driver's part in sweeping a command: checks it, freezes it, stores it, and ends a hopeless sweep."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
import sys
from typing import Any

from msgspec.structs import replace

from trialhead._checkpoints.checkpoint import Checkpoint
from trialhead._core.score import score
from trialhead._core.state import Job
from trialhead._driver.loop import DriverConfig
from trialhead._driver.run import RunView
from trialhead._journal.objects import Objects
from trialhead._model import command_line as line
from trialhead._model import commands as cmd
from trialhead._model import events as ev
from trialhead._model.redaction import HIDDEN
from trialhead._model.secrecy import Secrecy
from trialhead._model.specs import Reason
from trialhead._model.values import Values
from trialhead._project import code
from trialhead._project.provenance import command_line
from trialhead._worker.payload import Payload
from trialhead.tune._command import source, warm
from trialhead.tune._command.command import Command
from trialhead.tune._command.failures import MISUSE
from trialhead.tune._command.invocation import Plan
from trialhead.tune._command.program import CommandProgram
from trialhead.tune._sweep.policy import TunePolicy
from trialhead.tune._sweep.settings import Settings
from trialhead.tune.search._space import parse, walk
from trialhead.tune.search.sample import Function
from trialhead.tune.trainable.util import WrappedFunction

_ONLY_A_NAME = re.compile(r"([\w.-]+=)?\$?\{[\w.:/-]+\}")  # A placeholder or a macro.
MISUSES = 3
FAILURES_WITHOUT_END = 10  # Of any kind, where `num_samples` would never end the sweep.


class SweptCommand:
    def __init__(self, command: Command, settings: Settings, project: code.Code) -> None:
        self.command, self._settings, self._project = command, settings, project
        self.notes: list[cmd.Note] = []
        if isinstance(settings.trainable, WrappedFunction) and settings.trainable.parameters:
            raise ValueError(
                "with_parameters can't give objects to a command. Put their paths in its arguments."
            )
        several = settings.searcher.metric if isinstance(settings.searcher.metric, list) else []
        self._metrics = tuple(dict.fromkeys(filter(None, (settings.metric, *several))))
        self._check_pattern()
        self._check_placeholders()
        self._sources = source.sources_of(command.words)

    def pack(self, first_checkpoint: Checkpoint | None) -> Payload:
        command, found = self.command, self._sources
        others = {os.path.realpath(word): text for word, (text, _) in found.scripts.items()}
        others["the command"] = os.fsencode(shlex.join(command_line(command.words)))
        entries, imported, libraries = self._project.take_command(
            found.files, found.modules, found.code, others
        )
        configs = source.configs_of(command.words, found.files, [*entries, *imported])
        self._project.take_configs(configs.texts())
        can_start_warm = found.is_our_python and found.has_plain_start and not sys.flags.optimize
        if can_start_warm and (name := source.variable_set_before_imports(b"\n".join(entries), imported)):
            can_start_warm = False
            message = (
                f"The command starts cold, since its code sets {name} ahead of imports that may read that. "
                "Set it in the shell instead, and the command will start warm."
            )
            self.notes.append(cmd.Note("info", "command-cold", message))
        self._line = line.CommandLine(
            command.words,
            source.uses_hydra(b"\n".join(entries), imported) and not found.scripts,
            command.is_wandb,
        )
        plan = Plan(
            self._line,
            self._metrics,
            command.pattern,
            self._settings.delimiter,
            found.python_at,
            found.is_our_python,
            can_start_warm,
            source.calls_report([*entries, *imported]),
            tuple(word for word in command.words if os.path.realpath(word) in found.files),
            found.scripts,
            "" if sys.flags.isolated else os.path.abspath(sys.path[0]),
            configs,
            self._settings.mode,
        )
        packed = code.pack(
            CommandProgram(plan, first_checkpoint, self._settings.sync.sync_period), "The command", {}
        )
        if can_start_warm:
            packed.modules += tuple(sorted(filter(warm.is_fork_safe, libraries)))
        return packed

    def stored(self, objects: Objects) -> Values:
        """For readers, and for `trialhead sweep --resume`. A word that holds a secret is a stand-in."""
        command, words = self.command, []
        for at, (word, shown) in enumerate(zip(command.words, command_line(command.words), strict=True)):
            if HIDDEN in shown and not _ONLY_A_NAME.fullmatch(word):
                start, end = shown.partition(HIDDEN)[0], shown.rpartition(HIDDEN)[2]
                secret = word.removeprefix(start).removesuffix(end)
                objects.secrets.stand_in(secret, f"command/{at}", Secrecy.ANY)  # So that output hides it too.
            else:
                shown = objects.secrets.redact(word)
            words.append(word if shown == word else objects.secret(word, shown, f"command/words/{at}"))
        return {
            "words": words,
            "pattern": command.pattern,
            "is_hydra": self._line.is_hydra,
            "is_wandb": command.is_wandb,
            "target": command.target,
        }

    def policy(self, run: RunView, *arguments: Any) -> TunePolicy:
        return CommandPolicy(self, run, *arguments)

    def with_resume_call(self, config: DriverConfig, uri: str) -> DriverConfig:
        call = f"trialhead sweep --resume {shlex.quote(uri)}"
        if not self.command.is_from_cli:
            call = f"tune.Tuner.restore({uri!r}, command).fit()"
        return replace(config, resume_call=call)

    def _check_pattern(self) -> None:
        if (pattern := self.command.pattern) is None:
            return
        groups = list(re.compile(pattern).groupindex)
        if not groups and len(self._metrics) != 1:
            raise ValueError(
                f"The pattern {pattern!r} has no named group. Write (?P<loss>\\S+) for a number."
            )
        for metric in (it for it in self._metrics if groups and it not in groups):
            raise ValueError(
                f"The pattern has the groups {', '.join(groups)}, and the metric is {metric!r}. Name a group "
                "after the metric, or give the pattern one group with no name."
            )

    def _check_placeholders(self) -> None:
        """Here, and not in each trial. Where a function or the searcher gives keys, they can't be known."""
        words, space = self.command.words, self._settings.space
        nodes = list(walk(parse(space)))
        has_own_space = not nodes and not self._settings.uses_variants
        is_open = any(isinstance(node.source, Function) or not node.path for node in nodes)
        if self.command.is_wandb or has_own_space or is_open:
            return
        varying = list(dict.fromkeys(".".join(map(str, node.path)) for node in nodes))
        known = [name for name in line.names_in(space) if not name.endswith(".grid_search")]

        def is_key(name: str) -> bool:
            return name in known or any(name.startswith(f"{key}.") for key in varying)

        for name in line.CommandLine([word for word in words if not line.is_code(word)]).names():
            if not is_key(name) and name not in line.BUILT_IN:
                raise line.unknown_placeholder(name, [*known, *line.BUILT_IN])
        used = list(filter(is_key, line.CommandLine(words).names()))
        for key in (key for key in varying if used and not any(_overlap(key, name) for name in used)):
            raise ValueError(
                f"{key} is searched, but the command has no {{{key}}}, so it would never get that value. "
                "Add the placeholder. Or take out all of them, and each parameter is added as --KEY=VALUE."
            )


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


class CommandPolicy(TunePolicy):
    _can_wait_in_report = False  # The command would run on.

    def __init__(self, swept: SweptCommand, run: RunView, *arguments: Any) -> None:
        super().__init__(run, *arguments)
        self._swept = swept
        self._failures = self._misuses = 0
        self._has_worked = False

    def begin(self) -> cmd.Commands:
        self._failures = self._misuses = 0  # The user may have mended what an earlier driver met.
        self._has_worked = False
        yield from self._swept.notes
        yield from super().begin()

    def observe(self, event: ev.Event) -> cmd.Commands:
        commands = super().observe(event)
        if type(event) is not ev.JobEnded or event.outcome == "cancelled" or self._state.confirms(event.job):
            return commands
        job = self._run.view.every_job[event.job]
        return itertools.chain(commands, self._end_if_hopeless(job), self._end_at_target(job))

    def _end_if_hopeless(self, job: Job) -> cmd.Commands:
        self._has_worked |= job.failure is None or job.row_count > 0
        if job.failure is None or self._has_worked:
            return
        is_misuse = bool(job.failure.facts.get(MISUSE))
        self._failures, self._misuses = self._failures + 1, self._misuses + is_misuse
        is_endless = self._state.spec.planned_jobs is None and self._failures >= FAILURES_WITHOUT_END
        running = (it for it in self._state.jobs.values() if it.status == "RUNNING")
        if any(it.index < job.index or it.row_count for it in running):  # That one may be doing well.
            return
        if is_endless or (is_misuse and self._misuses >= MISUSES):
            message = f"the command failed in {self._failures} trials and worked in none"
            yield from self._end_search(Reason("command-failed", message, {"failures": self._failures}))

    def _end_at_target(self, job: Job) -> cmd.Commands:
        state, target = self._state, self._swept.command.target
        objective = state.spec.objective
        if target is None or objective is None or job.status != "TERMINATED":
            return
        reached = score(self._run.view, job, objective)
        if reached is not None and objective.signed(target) <= reached < math.inf:
            message = (
                f"{objective.metric} reached {objective.signed(reached):g}, and its target is {target:g}"
            )
            yield from self._end_search(Reason("target", message, {"target": target}))

    def _end_search(self, reason: Reason) -> cmd.Commands:
        """The trials that have started go on."""
        if self._state.search_ended is None:
            yield cmd.EndSearch(reason)
        for waiting in [it for it in self._state.pending.values() if not it.attempts]:
            yield cmd.Stop(waiting.id, reason, cancel=True)
