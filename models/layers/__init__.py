"""The kinds of layer. A file has a spec, with its parameters and its costs, and the module that computes it."""
