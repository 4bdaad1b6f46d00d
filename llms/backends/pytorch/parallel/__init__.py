"""`tensor_parallel`: processes that each hold a share of every layer. The first has the engine, and the rest follow."""
