"""Functions that work on a whole transform: training steps, shardings and state conversion."""
