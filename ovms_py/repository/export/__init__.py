"""Converting PyTorch weights to OpenVINO's format, and checking the result against its source.

The pull decides from config.json how to convert (`plan`), sets up the packages that are missing for it
(`environment`), describes the work in a `Conversion`, and calls `stages.export`. None of these import PyTorch, since
the pull's process may go on to be the server.

Each stage then runs in a process of its own (`__main__`): `merge` for a LoRA adapter, `convert`, `gptq` for 4-bit
weights, `checks.reference` and `checks.compare`. So only one copy of the weights is in memory at a time, and each stage
can have the release of transformers that it needs, for which `source.resaved` translates what a newer one wrote. A
model that optimum exports wrongly, or not at all, gets an adapter in `architectures`. Speech models have the same
stages, in `speech`.
"""
