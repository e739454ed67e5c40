"""How a model is to be loaded. `planner.py` is the way in, and each kind of model has its own planner."""
