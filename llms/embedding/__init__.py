"""Embeddings and reranking, for the models that write no text."""
