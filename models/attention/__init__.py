"""Attention over packed rows. Every back end is a `layout.Backend` and gives the result of `plain_attention`."""
