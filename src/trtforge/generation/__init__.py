"""Models that generate: a loop around a step, which keeps what it has seen in a cache.

Such a model is exported as one graph, which reads an item and a whole answer in a single pass. That
graph is the reference, and is what lowering works on. Its encoder and its step are then cut out as
engines, and `generator` runs those in a loop, so the loop is checked against a graph that has none.
"""
