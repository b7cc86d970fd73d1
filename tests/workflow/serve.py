"""Runs ONNX graphs as a server would, in a process in which JAX cannot be imported.

It answers each pickled `(graph, inputs)` on its input with the outputs by name, or the error.
"""

import pickle
import sys

sys.modules.update(jax=None, jaxlib=None, jaxfit=None)

import onnxruntime  # noqa: E402

while sys.stdin.buffer.peek():
    graph, inputs = pickle.load(sys.stdin.buffer)
    try:
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        answer = dict(zip(names, session.run(None, inputs), strict=True))
    except Exception as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
