"""Proper losses: pass one as `loss=` to an estimator or to a constructor of supervision."""

from dimly.simplex.losses import Brier, CostWeighted, Log, ProperLoss, Spherical, Tsallis

__all__ = ["Brier", "CostWeighted", "Log", "ProperLoss", "Spherical", "Tsallis"]
