"""Speed and memory, measured against llama.cpp and transformers. `make bench` runs them."""
