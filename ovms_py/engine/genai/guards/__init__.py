"""Guards against faults of openvino-genai 2026.4 that give a wrong reply, nearly always with no error.

How the engine's prefix cache works
-----------------------------------

The KV cache is cut into blocks, of 32 tokens on a CPU and 16 on a GPU. The engine lists each block under a *prefix
hash*: a hash of all the tokens from the start of the sequence to the last one in that block. A new sequence is handed
every listed block whose hash is that of one of its own prefixes, and computes only the rest. That includes a *partial
block*, the part-filled one in which an earlier sequence ended, which the new sequence goes on filling.

A hybrid model (Mamba or linear attention beside ordinary attention) also has a *recurrent state* for each sequence,
listed in the same way. Unlike a block, a state changes with every token and cannot go back. The engine's own
checkpoints of it are turned off, and `batching/checkpoints.py` makes ours.

All of this is right as long as a listed block holds what its hash says, and has one writer. Each fault below breaks
one of the two, and the reply then continues another text, which may be another client's. The engine tells nothing of
its cache, so `batching/prefix_index.py` keeps our own record of what it may hold.

The faults, and their guards
----------------------------

A guard in `at_load.py` narrows the settings once, for the load plan. A guard in `at_admission.py` decides, before each
step, what the engine is given. No guard calls another, but the three that keep a prefill unsplit leave it to
PrefillInOneStep to cut a long prompt into chunks.

    Fault                                                          Guard
    -------------------------------------------------------------  -----------------------------
    Two sequences are handed one partial block, and both write     OneWriterPerBlock
    A block is listed before it is computed                        PrefillInOneStep
    A block stays listed under draft tokens that were rejected     HideDraftTokens
    Sampling favours the draft model's tokens                      ExactDraftSampling
    A prompt that ends on a listed state has a token read twice    EvictStaleState
    A recurrent state cannot take back a rejected token            no_speculation_with_states
    Without prefix caching, a state is lost between two steps      always_cache_states
    A state's checkpoint is listed under a shorter prefix's hash   one_state_per_sequence
    Eviction leaves blocks listed that have lost their tokens      no_caching_with_eviction
    A model and its draft get out of sync in a split prefill       unsplit_prefill_with_draft
    An image is split, though its tokens attend to each other      unsplit_prefill_with_images
    Without chunked prefill, a shared block is written to uncopied always_split_fuse

When a guard can go
-------------------

tests/ovms_py/engine/genai/test_guards.py runs each fault's scenario twice, against the model without any cache: with
all guards, where the replies must be right, and without that one guard, where they must be wrong. When an upgrade of
the engine makes the second half fail, the fault is fixed. Delete the guard and its row above, unless its
docstring names a second job.
"""
