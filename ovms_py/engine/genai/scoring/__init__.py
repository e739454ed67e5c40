"""The back ends for embeddings and reranking."""
