"""Optimizer transforms for JAX that skip a bad step whole."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from optx import amp
from optx import states as states
from optx._base.by_path import by_path
from optx._base.optax_habits import missing_name as _missing_name
from optx._core.apply import apply_updates
from optx._core.norms import global_norm
from optx._core.protocol import GradientTransformation
from optx._core.report import Report, report
from optx._core.rollback import rollback
from optx._exchange.sparse import SparseGrad, top_k_magnitude
from optx._exchange.workers import per_worker
from optx._inspect.checkup.checkup import Checkup, checkup
from optx._inspect.diagnose import Diagnosis, diagnose
from optx._inspect.explain import explain
from optx._inspect.metrics import metrics
from optx._training.convert.convert import convert_state
from optx._training.data_parallel import data_parallel
from optx._training.local_steps import local_steps
from optx._training.state_shardings import state_shardings
from optx._training.train_step import train_step
from optx.transforms._accumulate import accumulate
from optx.transforms._adam import AdamState, adam, adamw, scale_by_adam
from optx.transforms._average import average_weights, averaged_params
from optx.transforms._chain import chain
from optx.transforms._clip import clip_by_global_norm, clip_by_norm, clip_by_value
from optx.transforms._compact import compact
from optx.transforms._decay import add_decayed_weights
from optx.transforms._dgc.residual import dgc_step
from optx.transforms._dgc.stage import dgc
from optx.transforms._dgc.traffic import dgc_traffic
from optx.transforms._muon import muon
from optx.transforms._nadam import NAdamState, nadam, nadamw, scale_by_nadam
from optx.transforms._partition import freeze, partition
from optx.transforms._record_norms import record_norms
from optx.transforms._scale import scale, scale_by_learning_rate
from optx.transforms._schedules import piecewise_constant, warmup_cosine, warmup_stable_decay
from optx.transforms._sgd import sgd, trace
from optx.transforms._skip_if import skip_if
from optx.transforms._skip_spikes import skip_spikes
from optx.transforms._soap.stage import soap

__version__ = "0.4.0"

if not _TYPE_CHECKING:  # A type checker would otherwise accept any name.
    __getattr__ = lambda name: _missing_name(amp.__all__, name)

__all__ = [
    "AdamState",
    "Checkup",
    "Diagnosis",
    "GradientTransformation",
    "NAdamState",
    "Report",
    "SparseGrad",
    "accumulate",
    "adam",
    "adamw",
    "add_decayed_weights",
    "amp",
    "apply_updates",
    "average_weights",
    "averaged_params",
    "by_path",
    "chain",
    "checkup",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "compact",
    "convert_state",
    "data_parallel",
    "dgc",
    "dgc_step",
    "dgc_traffic",
    "diagnose",
    "explain",
    "freeze",
    "global_norm",
    "local_steps",
    "metrics",
    "muon",
    "nadam",
    "nadamw",
    "partition",
    "per_worker",
    "piecewise_constant",
    "record_norms",
    "report",
    "rollback",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_nadam",
    "sgd",
    "skip_if",
    "skip_spikes",
    "soap",
    "state_shardings",
    "top_k_magnitude",
    "trace",
    "train_step",
    "warmup_cosine",
    "warmup_stable_decay",
]
