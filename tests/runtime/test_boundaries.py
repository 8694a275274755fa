import subprocess
import sys

# A model of one layer, whose attention copies the previous token's embedding, and whose head
# then names the token after that one. So it counts in pairs: 3, 7, 4, 8, 5.
SCRIPT = """
import sys
import numpy as np
from fewbits.kernels import _core
from fewbits.kernels.cache_rows import CacheRows
from fewbits.numeric.formats import as_format
from fewbits.runtime import drafts, engine, graph, program, requests, runner, scheduler, steps
from fewbits.runtime import store
from fewbits.runtime.steps import Buffer, Operand

size, eye = 16, np.eye(16, dtype=np.float32)
hidden, ones, mean, logits = (Buffer(name, size) for name in ("hidden", "ones", "mean", "logits"))
body = [
    steps.Lookup(eye, hidden),
    steps.Dense(hidden, Operand(ones), np.ones_like(eye), None),
    steps.Attend(steps.Heads(1, 1, size), *map(Operand, (ones, ones, hidden)), mean,
                 is_causal=True, window=2),
    steps.Elementwise(Operand(mean), Operand(hidden), size, scale=-2, adds=True),
]
head = [steps.Dense(hidden, Operand(logits), -np.roll(eye, 1, 0), None)]
format = CacheRows(as_format("float32"), size)
model = runner.GraphRunner(
    graph.Graph(body, head, [hidden], logits, {0: None}, {size: format}),
    program.Core(_core.supported_kernels()[0], lambda: 1),
)
loop = scheduler.Scheduler(model, store.Store(model, 1e6, True), drafts.Drafter(model, None), 4)
running = engine.EngineLoop(lambda: loop, None, requests.ModelSettings, 100, 4).start()
(job,) = running.submit([([3, 7], requests.Settings(5))])
print(job.result().ids, {"torch", "transformers"} & sys.modules.keys())
"""


def test_a_graph_runs_without_torch_or_transformers():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout == "[4, 8, 5, 9, 6] set()\n", done.stderr
