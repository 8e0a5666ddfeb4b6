"""LiteRT's flatbuffer, from a QDQ or float model.

source → lowering (writers, fusing) → integers → flatbuffer. Only the last step needs LiteRT's package.
"""
