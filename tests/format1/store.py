"""Run with release 1's own code: stores what a user of it could, for one model."""

import sys
from pathlib import Path

from sketchfuse.compiler import api, compile
from sketchfuse.compiler.frontends.sf import write_sf
from sketchfuse.compiler.options import Options
from sketchfuse.compiler.tuning.keys import SKETCH, site_of, summary
from sketchfuse.compiler.tuning.log import Config, Entry, Log, write_log
from sketchfuse.compiler.workbench.plan_file import plan_text
from sketchfuse.runtime import cache_blob

model, folder, target = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
options = Options(target=target)
(graph,) = api.read_graphs(model, options)
plan = api.make_plan(graph, options.targets[0], options)

write_sf(graph, folder / "model.sf")
(folder / "plan.toml").write_text(plan_text(plan, options.settings))
entries = {site_of(SKETCH, step.job): Entry(summary(step.sketch), Config.of(step.schedule)) for step in plan.steps}
write_log(folder / "tuning.toml", Log(entries))
compile(model, folder / "package", target=target)
(folder / "blob").write_bytes(cache_blob(folder / "package", "an id"))
