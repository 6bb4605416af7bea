"""Runs the kernels' PTX on the CPU. docs/simulator.md says what that proves."""

from tests.sim.driver import simulate
from tests.sim.machine import SimulationError

__all__ = ["SimulationError", "simulate"]
