"""A model on disk. Start at `folder.ModelFolder`, which reads it.

layout, fingerprint, provenance          which files make it up, whether they have changed, and where they came from
graph_facts, gguf                        what its graph or its GGUF header says
preprocessing/                           its tokenizer, and how it takes images
sentence_modules, voices                 an embedder's pooling, and a speech model's voices
filesystem, text, code_page, handover    file operations that work under Windows' rules too
"""
