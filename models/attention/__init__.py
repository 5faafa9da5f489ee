"""Attention over packed rows. Every back end is an `Attend` and gives the result of `plain_attention`."""
