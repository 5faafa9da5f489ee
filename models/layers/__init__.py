"""A layer and its blocks. Each block's file has its spec (parameters, FLOPs, cache) and its Flax module."""
