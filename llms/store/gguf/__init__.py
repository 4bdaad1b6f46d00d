"""Files from llama.cpp and Ollama, read as checkpoints in transformers' layout."""
