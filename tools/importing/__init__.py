"""Translates other trainers' configs into recipes, for `horizonlm import_config`.

`parsing` reads the file, `formats` picks the module of the trainer that it is for, and `recipe` writes the result. Each
trainer's `translate` works on a `ForeignConfig`, with the help of `training_arguments`, `objectives` and `data`.
"""
