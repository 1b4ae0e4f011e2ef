"""Find, score and steer concept subspaces in language models (Guerner et al., arXiv 2307.15054).

The names in `__all__` are the public API; the modules behind them are not.
"""

# These load on first use (PEP 810), so that work on arrays imports nothing but JAX.
__lazy_modules__ = [
    "geoprobe.data.concepts.loading",
    "geoprobe.data.corpora.example",
    "geoprobe.data.corpora.reading",
    "geoprobe.data.tasks.loading",
    "geoprobe.models.forward",
    "geoprobe.models.loading",
    "geoprobe.studies.circuit.result",
    "geoprobe.results.comparison.compare",
    "geoprobe.studies.contrast.result",
    "geoprobe.studies.detect.result",
    "geoprobe.studies.erase.result",
    "geoprobe.studies.probe.result",
    "geoprobe.results.storage.subspace_file",
    "geoprobe.studies.trace.result",
    "geoprobe.interventions.attaching",
    "geoprobe.studies.circuit.study",
    "geoprobe.studies.contrast.study",
    "geoprobe.studies.detect.study",
    "geoprobe.studies.erase.study",
    "geoprobe.studies.probe.study",
    "geoprobe.interventions.steering",
    "geoprobe.studies.trace.study",
]

from geoprobe.core.errors import InputError, Notice
from geoprobe.core.head import Head
from geoprobe.core.place import Place
from geoprobe.core.subspace import Subspace
from geoprobe.core.version import __version__ as __version__
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.corpora.reading import read_examples
from geoprobe.data.tasks.loading import load_task
from geoprobe.finders.causal import fit_causal
from geoprobe.finders.fit import Fit
from geoprobe.finders.inlp import fit_inlp
from geoprobe.finders.leace import fit_leace
from geoprobe.finders.mean_difference import fit_mean_difference
from geoprobe.finders.rlace import fit_rlace
from geoprobe.finders.unembedding import fit_unembedding
from geoprobe.interventions.attaching import attach
from geoprobe.interventions.steering import steer
from geoprobe.models.forward import forward, logit_lens
from geoprobe.models.loading import load_model
from geoprobe.results.comparison.compare import compare
from geoprobe.results.storage.subspace_file import load_subspace, save_subspace
from geoprobe.scores.affine.intervention import condition, intervene
from geoprobe.scores.affine.observed import correlational_erasure, word_information
from geoprobe.scores.affine.sums import evaluate, spillover
from geoprobe.scores.definitions import Scores
from geoprobe.studies.circuit.result import Circuit, load_circuit
from geoprobe.studies.circuit.study import circuit
from geoprobe.studies.contrast.result import Contrast, load_contrast
from geoprobe.studies.contrast.study import contrast
from geoprobe.studies.detect.result import Detector, load_detector
from geoprobe.studies.detect.study import detect
from geoprobe.studies.erase.result import Erasure, load_erasure
from geoprobe.studies.erase.study import erase
from geoprobe.studies.probe.result import Run, load_run
from geoprobe.studies.probe.study import probe
from geoprobe.studies.trace.result import Trace, load_trace
from geoprobe.studies.trace.study import trace

__all__ = [
    "Circuit",
    "Contrast",
    "Detector",
    "Erasure",
    "Example",
    "Fit",
    "Head",
    "InputError",
    "Notice",
    "Place",
    "Run",
    "Scores",
    "Subspace",
    "Trace",
    "attach",
    "circuit",
    "compare",
    "condition",
    "contrast",
    "correlational_erasure",
    "detect",
    "erase",
    "evaluate",
    "fit_causal",
    "fit_inlp",
    "fit_leace",
    "fit_mean_difference",
    "fit_rlace",
    "fit_unembedding",
    "forward",
    "intervene",
    "load_circuit",
    "load_concept",
    "load_contrast",
    "load_detector",
    "load_erasure",
    "load_model",
    "load_run",
    "load_subspace",
    "load_task",
    "load_trace",
    "logit_lens",
    "probe",
    "read_examples",
    "save_subspace",
    "spillover",
    "steer",
    "trace",
    "word_information",
]
