"""Runs the engine in this folder once: python infer.py [inputs.npz] [outputs.npz]

With no inputs it runs on ones. export.json lists the names, types and shapes that the engine takes.
"""

import sys
from pathlib import Path

import numpy as np

import pipeline

if __name__ == "__main__":
    with pipeline.open_engine(Path(__file__).parent) as engine:
        if len(sys.argv) > 1:
            inputs = dict(np.load(sys.argv[1]))
        else:
            inputs = engine.pinned_inputs()
            for name, array in inputs.items():
                if not engine.inputs[name].is_shape_tensor:
                    array[...] = 1
        outputs = engine(inputs)
    for name, array in outputs.items():
        print(name, array.dtype, array.shape)
    if len(sys.argv) > 2:
        np.savez(sys.argv[2], **outputs)
