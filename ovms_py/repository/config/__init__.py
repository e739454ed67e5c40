"""OVMS's two configuration files: config.json lists the models, and a graph.pbtxt holds one model's settings."""
