"""After a failed verification: save the inputs, name the first node that diverges, and look for pins that pass."""

from __future__ import annotations

import contextlib
import logging
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline import files, system
from pipeline.checks import locate
from pipeline.checks.compare import compare_all
from pipeline.errors import PipelineError, VerificationError
from pipeline.graph import cpu, load
from pipeline.graph.edit import DT
from pipeline.graph.interface import expose
from pipeline.graph.normalize import load_normalized
from pipeline.graph.precision.retype import retype
from pipeline.graph.precision.simulate import simulation
from pipeline.graph.synthetic import Arrays
from pipeline.overrides import override
from pipeline.stages import build, compile_plan, graphs, loaded, prepare, targets
from pipeline.stages.build import Built
from pipeline.stages.graphs import Graph
from pipeline.stages.job import Job
from pipeline.stages.reference import Reference, check
from pipeline.stages.source import Source
from pipeline.trt import remote

log = logging.getLogger(__name__)
_MOST_PINS_SHOWN = 12


def explain(
    job: Job, source: Source, built: Built, reference: Reference, which: str, failure: dict[str, Any]
) -> tuple[dict[str, Any], VerificationError]:
    """`which` is the check that failed: the search runs real engines for `engine`, and the simulation for `graph`."""
    inputs = job.folder / "failing_inputs.npz"
    _save(inputs, reference.cases[failure["failing_case"]].feeds)
    facts: dict[str, Any] = {"failing_inputs": inputs}
    message = f"the {which} does not match the source model: {failure['reason']}."
    fix = "use a wider precision, or raise verify.max_error and verify.rms_error if this error is acceptable."
    if "in the source model itself" in failure["reason"]:
        return facts, VerificationError(
            message, "give inputs that suit the model with verify.data=, or mend the model."
        )
    if built.graph is None:
        return facts, VerificationError(
            message, "check that engine= was built from this model, and set precision= to its precision."
        )
    if job.settings.verify.repair_budget_s:
        try:
            _search(job, source, built.graph, reference, which == "engine", failure["failing_case"], facts)
        except PipelineError as error:  # the verdict stands, whatever happens to the search
            log.info("The search for the cause stopped: %s", error)
    if node := facts.get("first_divergence"):
        message += f" It first diverges at {node['op']} '{node['node']}'."
    if node and which == "engine" and node["op"] == "ConvTranspose":
        fix = f"try tuning.rewrites=[deconv_as_conv,deconv_as_shuffle], which avoid that kernel; or {fix}"
    if found := facts.get("repair"):
        count = len(found["keep_nodes"])
        how = f"add {system.shell_quote(found['override'])}, or run" if count <= _MOST_PINS_SHOWN else "run"
        fix = f"it passes with {count} node{'s' * (count > 1)} kept in fp32: {how}\n       {found['command']}"
    return facts, VerificationError(message, fix)


def _save(path: Path, feeds: Arrays) -> None:
    """As numpy.savez would, but for any tensor name."""
    with files.replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in feeds.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _search(
    job: Job, source: Source, graph: Graph, reference: Reference, on_gpu: bool, case: int, facts: dict[str, Any]
) -> None:
    deadline = time.monotonic() + job.settings.verify.repair_budget_s
    quiet = job.changed({})
    base = prepare.rewritten(quiet, source)
    exact, failing = base.clone(), load_normalized(graph.path)
    retype(exact, lambda node: DT.FLOAT, io=DT.FLOAT, keep_casts=True)

    def execute(model: ir.Model) -> contextlib.AbstractContextManager[Any]:
        return _as_engine(quiet, source, model) if on_gpu else cpu.open_model(simulation(model))

    def agree(names: list[str]) -> bool:
        job.progress("looking for the first node that diverges", 0, None)
        with cpu.open_model(expose(exact, names)) as wanted, execute(expose(failing, names)) as got:
            pair = wanted(reference.cases[case].feeds), got(reference.feeds[case])
        # Inside a graph an infinity can be meant, as in an attention mask.
        expected = {name: np.where(np.isfinite(array), array, 0) for name, array in pair[0].items()}
        actual = {
            name: np.where(np.isfinite(pair[0][name]), array, 0) if array.shape == expected[name].shape else array
            for name, array in pair[1].items()
        }
        return not any(item.problem for item in compare_all(expected, actual, reference.tolerance))

    def passes(pins: list[str]) -> bool:
        job.progress(f"trying {len(pins)} nodes in fp32", 0, None)
        with execute(prepare.prepare(quiet, source, graph.calibrated, pins)[0]) as run:
            return check(reference, run, stop_early=True)["status"] == "passed"

    if (culprit := locate.first_divergence(exact, failing, agree, deadline)) is None:
        return
    start = next((node for node in base.graph if node.name == culprit.name), base.graph[-1])
    facts["first_divergence"] = {"node": start.name, "op": start.op_type}
    if graphs.effective_precision(job, source) in ("fp32", "tf32"):
        return
    suspects = locate.by_distance(base, start)
    pins = locate.smallest_passing(suspects, passes, deadline)
    if pins and len(pins) <= max(_MOST_PINS_SHOWN, len(suspects) // 2):  # more than that is simply fp32
        keep = [*job.settings.casting.keep_nodes, *pins]
        command = job.changed({"casting.keep_nodes": keep}).save_as_experiment("repaired")
        facts["repair"] = {"keep_nodes": pins, "override": override("casting.keep_nodes", keep), "command": command}


@contextlib.contextmanager
def _as_engine(job: Job, source: Source, model: ir.Model) -> Iterator[Any]:
    """A trial engine, which is not stored."""
    with files.scratch_folder() as folder:
        path, plan = folder / "model.onnx", folder / "engine.plan"
        load.save(model, path)
        options = targets.effective_options(job, graphs.effective_precision(job, source))
        compile_plan.build_with_caches(
            job, compile_plan.request(job, options, path, plan, build.engine_profiles(job, source))
        )
        with job.gpu_alone(), loaded.engine(job, plan, ""):
            yield lambda feeds: job.child.call(remote.run, plan, feeds)
            job.child.call(remote.unload, plan)
